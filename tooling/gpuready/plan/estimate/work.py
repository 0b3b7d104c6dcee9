"""What a run computes, whichever device it is on."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from gpuready.model.layers import Shapes
from gpuready.plan.run_plan import RunPlan

_IN_A_LAYER = re.compile(r"(^|\.)(layers|h|blocks)\.\d+\.")
_OTHER_TOWERS = re.compile(r"vision|visual|audio|(^|\.)mtp\.")
_ROUTED_EXPERT = re.compile(r"\.experts\.|block_sparse_moe\.(in|out)put_linear")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")


class Unknown(Exception):
    """Why there is no estimate."""


@dataclass(frozen=True)
class Size:
    """Of the text model."""

    layers: int
    width: int
    vocabulary: int
    parameters: float  # in all the layers
    active: float  # of those, what one token passes through
    heads: int = 0

    @property
    def head(self) -> int:
        return self.width * self.vocabulary

    @classmethod
    def of(cls, config: Mapping[str, Any], shapes: Shapes) -> Size:
        bits = (config.get("quantization_config") or {}).get("bits") or 4
        text = {**config, **(config.get("text_config") or {})}

        def first(*keys: str) -> int:
            return next((text[key] for key in keys if isinstance(text.get(key), int)), 0)

        counts = {
            name: _parameters(name, shape, bits)
            for name, shape in shapes.items()
            if _IN_A_LAYER.search(name) and not _OTHER_TOWERS.search(name)
        }
        total, experts = sum(counts.values()), first(*_EXPERTS)
        routed = sum(count for name, count in counts.items() if _ROUTED_EXPERT.search(name))
        idle = 1 - (first("num_experts_per_tok", "moe_topk") or experts) / experts if experts else 0
        layers, width = first("num_hidden_layers", "n_layer"), first("hidden_size", "n_embd")
        if not (total and layers and width and first("vocab_size")):
            raise Unknown("the sizes of the model's layers are unknown")
        return cls(
            layers,
            width,
            first("vocab_size"),
            total,
            total - idle * routed,
            first("num_attention_heads", "n_head"),
        )


def _parameters(name: str, shape: tuple[int, ...], bits: int) -> float:
    """Weights that were saved quantized are packed, several to a number."""
    count = math.prod(shape)
    if name.endswith(".qweight"):  # GPTQ and AWQ
        return count * 32 / bits
    if name.endswith(".weight") and shape[1:] == (1,):  # bitsandbytes
        return count * 2
    if name.endswith("_blocks"):  # MXFP4
        return count * 2
    return count if len(shape) > 1 and not re.search("scale|zeros", name) else 0


class Sequences(NamedTuple):
    """The training set as batches draw from it, after cutting and packing."""

    lengths: Mapping[int, int]  # tokens, to how many are that long; of a pair, its longer side
    tokens: int  # in one epoch, without padding
    trained_tokens: int

    @property
    def total(self) -> int:
        return sum(self.lengths.values())

    def cut(self, limit: int) -> Sequences:
        lengths: Counter[int] = Counter()
        for length, count in self.lengths.items():
            lengths[min(length, limit)] += count
        share = sum(n * c for n, c in lengths.items()) / sum(n * c for n, c in self.lengths.items())
        return Sequences(lengths, round(self.tokens * share), round(self.trained_tokens * share))

    def longest_of(self, rows: int, power: int = 1) -> float:
        """The expected length, to that power, of the longest among so many drawn at random."""
        lengths, total = sorted(self.lengths), self.total
        within = itertools.accumulate((self.lengths[length] for length in lengths), initial=0)
        chances = itertools.pairwise((count / total) ** rows for count in within)
        return float(sum(n**power * (b - a) for n, (a, b) in zip(lengths, chances, strict=True)))


class Batch(NamedTuple):
    """The average one, on one device."""

    rows: float
    length: float  # with padding
    context: float  # the length that attention works on, for the average token
    head_tokens: float

    @property
    def tokens(self) -> float:
        return self.rows * self.length


@dataclass(frozen=True)
class Work:
    plan: RunPlan
    size: Size
    sequences: Sequences
    trained_share: float = 1  # of the weights, if there is no adapter

    @property
    def trained(self) -> float:
        """Parameters. An adapter's are too few to count."""
        return 0 if self.plan.lora else self.trained_share * (self.size.parameters + self.size.head)

    @property
    def _examples(self) -> int:
        generation = self.plan.generation
        return self.sequences.total * (generation.completions.value if generation else 1)

    @property
    def steps(self) -> int:
        return self.plan.steps(self.sequences.total)

    @property
    def _batches_an_epoch(self) -> int:
        plan = self.plan
        share = self._examples / (plan.batch_size.value * plan.hardware.world_size)
        return max(math.floor(share) if plan.drops_last_batch else math.ceil(share), 1)

    @property
    def batches(self) -> int:
        """On one device. An epoch's last step may have fewer than the others."""
        each_step = self.plan.gradient_accumulation_steps.value
        epochs, steps = divmod(self.steps, math.ceil(self._batches_an_epoch / each_step))
        return epochs * self._batches_an_epoch + steps * each_step

    @property
    def _rows(self) -> float:
        batches = self._batches_an_epoch * self.plan.hardware.world_size
        return min(self._examples / batches, self.plan.batch_size.value)

    @property
    def tokens(self) -> int:
        """Of the data, over the whole run."""
        rows = self._rows * self.batches * self.plan.hardware.world_size
        return round(rows * (self.sequences.tokens / self.sequences.total + self._new_tokens))

    @property
    def _new_tokens(self) -> int:
        return self.plan.generation.max_new_tokens.value if self.plan.generation else 0

    @cached_property
    def batch(self) -> Batch:
        plan, sequences = self.plan, self.sequences
        rows, drawn = self._rows * plan.sequences_a_row, math.ceil(self._rows)
        if plan.fills_rows and (limit := plan.max_seq_length.value):
            return Batch(rows, limit, limit, rows * limit)
        # Even a flat batch is padded for attention.
        length = sequences.longest_of(1 if plan.is_lean else drawn)
        context = sequences.longest_of(drawn, power=2) / length
        length, context = length + self._new_tokens, context + self._new_tokens
        share = sequences.trained_tokens / sequences.tokens if plan.is_lean else 1
        head_tokens = rows if plan.scores_rows else rows * length * share
        return Batch(rows, length, context, head_tokens)

    @property
    def forward_passes(self) -> int:
        """Without gradients: the reference model's, and for KTO both models' on unmatched rows."""
        return self.plan.has_reference + 2 * (self.plan.method == "kto")

    @property
    def passes(self) -> int:
        """Through the layers, counting the backward pass as one."""
        return 2 + self.plan.gradient_checkpointing.value + self.forward_passes

    def layer_flops(self, context: float) -> float:
        """For a token, in all the layers. Frozen weights need no gradient of their own."""
        size, products = self.size, self.passes + (0 if self.plan.lora else self.trained_share)
        # Causal attention is 2 FLOP a position and channel, and its backward pass 2.5 times that.
        return 2 * size.active * products + 2 * context * size.width * size.layers * (
            self.passes + 1.5
        )

    @property
    def head_flops(self) -> float:
        """For a token."""
        return 2 * self.size.head * (2 + (self.plan.lora is None) + self.forward_passes)
