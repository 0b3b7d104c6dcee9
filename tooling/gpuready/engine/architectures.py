"""A transformers config and its tensor names, in GGUF's terms. All else is refused by name."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import gguf
from gguf import MODEL_TENSOR

from gpuready.engine import features
from gpuready.engine.config import Config
from gpuready.engine.errors import Unsupported as Unsupported
from gpuready.engine.families import FAMILIES
from gpuready.model.errors import Damaged

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"

# Settings that change the arithmetic, and the one value that the engine implements.
_FIXED = {
    "hidden_act": "silu",
    "hidden_activation": "gelu_pytorch_tanh",
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "auto_map": None,
}
_EXTRA_LAYERS = "num_nextn_predict_layers"
_ROTATED = (MODEL_TENSOR.ATTN_Q, MODEL_TENSOR.ATTN_K)
_MAY_HAVE_BIAS = (
    *_ROTATED,
    MODEL_TENSOR.ATTN_V,
    MODEL_TENSOR.ATTN_OUT,
    MODEL_TENSOR.FFN_EXP_PROBS_B,
    MODEL_TENSOR.INDEXER_K_NORM,
)
_NAME = re.compile(
    r"(model\.layers\.(?P<layer>\d{1,9})\.)?(?P<module>.+?)([._](?P<kind>weight|bias))?"
)
_EXPERT = re.compile(r"(?<=\.experts\.)(\d{1,9})\.")


@dataclass(frozen=True)
class Part:
    """One GGUF tensor, and how it is made from the checkpoint's."""

    name: str
    role: MODEL_TENSOR
    sources: tuple[str, ...]
    stacked: bool = False  # from one source for each expert
    piece: int | None = None  # where a source holds two tensors
    interleave_heads: bool = False


class Architecture:
    def __init__(self, stated: Mapping[str, Any]):
        if (kind := str(stated.get("model_type"))) not in FAMILIES:
            raise Unsupported(f"the architecture {kind!r}, only {', '.join(FAMILIES)}")
        self.family = family = FAMILIES[kind]
        self.name = gguf.MODEL_ARCH_NAMES[family.arch]
        self.config = config = Config(stated, family.defaults)
        for key, expected in _FIXED.items():
            if key not in family.honours:
                config.require(key, expected)
        windowed = "sliding_attention" in config.sequence("layer_types")
        if windowed and "layer_types" not in family.honours:
            raise Unsupported("the setting layer_types = sliding_attention")
        used = [features.transformer, family.attention, *family.extras]
        if config.rope_type in family.rope_scalings:
            used.append(family.rope_scalings[config.rope_type])
        elif config.rope_type != "default":
            raise Unsupported(f"the RoPE scaling {config.rope_type!r}")
        self.settings = {key: value for read in used for key, value in read(config).items()}
        self.tied = bool(config.get("tie_word_embeddings"))
        self.vocab = config.whole("vocab_size")

    @property
    def context(self) -> int:
        """The most positions that the engine will run."""
        limits = ["context_length", "attention.indexer.top_k"]
        if "rope_factors_long" in self.settings:
            limits.append("rope.scaling.original_context_length")
        return min(filter(None, map(self.count, limits)))

    def count(self, setting: str) -> int:
        """A whole-number setting, or 0 if this model has none."""
        value = self.settings.get(setting)
        return value if isinstance(value, int) else 0

    def parts(self, names: Mapping[str, object]) -> Iterator[Part]:
        """The GGUF tensors for a checkpoint with these tensor names."""
        if not names:
            raise Unsupported("pickled weights", "save the model again, as safetensors")
        if not self.tied and HEAD not in names:
            raise Damaged(f"the weights lack {HEAD}, and tie_word_embeddings is not set")
        experts: dict[str, dict[int, Part]] = {}
        for source in names:
            for part in self._parts_of(source):
                if expert := _EXPERT.search(source):
                    experts.setdefault(part.name, {})[int(expert[1])] = part
                else:
                    yield part
        count = self.count("expert_count")
        for name, found in experts.items():
            if len(found) != count or max(found) >= count:
                raise Damaged(f"config.json says {count} experts, which are not those in {name}")
            sources = tuple(found[expert].sources[0] for expert in range(count))
            yield replace(found[0], sources=sources, stacked=True)

    def _parts_of(self, source: str) -> Iterator[Part]:
        if not (match := _NAME.fullmatch(_EXPERT.sub("", source))):
            raise Unsupported(f"the tensor {source!r}")
        # Layers past the last predict further tokens, and transformers leaves them out too.
        layers = self.count("block_count")
        spare = 0 <= int(match["layer"] or -1) - layers < self.config.count(_EXTRA_LAYERS)
        if spare or source.endswith(".rotary_emb.inv_freq") or (self.tied and source == HEAD):
            return
        roles = self._roles(match["module"], bool(match["layer"]))
        if not roles or (match["kind"] == "bias" and roles[0] not in _MAY_HAVE_BIAS):
            raise Unsupported(f"the tensor {source}")
        for piece, role in enumerate(roles):
            name = gguf.TENSOR_NAMES[role].format(bid=match["layer"])
            yield Part(
                f"{name}.{match['kind'] or 'weight'}",
                role,
                (source,),
                piece=piece if len(roles) > 1 else None,
                interleave_heads=self.family.interleaved_heads and role in _ROTATED,
            )

    def _roles(self, module: str, in_layer: bool) -> tuple[MODEL_TENSOR, ...]:
        if in_layer and module in self.family.tensors:
            return self.family.tensors[module]
        role = self._first_layer.get_type(f"model.layers.0.{module}" if in_layer else module)
        return () if role is None else (role,)

    @cached_property
    def _first_layer(self) -> gguf.TensorNameMap:
        return gguf.get_tensor_name_map(self.family.arch, 1)
