"""The most that a GPU holds in a run: at loading, in training, in evaluation or at saving."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from gpuready.base.console import size
from gpuready.plan.run_plan import RunPlan
from gpuready.plan.sharding import bytes_of, on_each_gpu
from gpuready.workers.messages.memory import Moment, Step, Trace

Phase = Literal["loading", "training", "evaluation", "saving"]
Parts = dict[str, float]

NEAR = 0.9  # of the free memory; a run that needs more may not fit
CONTEXT = 2**29  # CUDA's, with cuBLAS's workspaces
_COLLECTIVES = 2**30  # NCCL's buffers, and the streams that it uses
_PYTHON = 3 * 2**28  # with torch loaded, for a run on the CPU
# Shares of what comes and goes, which torch's allocator holds beside it. The first parts the
# published runs that just fitted from those that died. The second is usual where there is room.
_FRAGMENTED, _CACHED = 0.25, 0.3
_FRAGMENTED_IF_EXPANDABLE = 0.05
_PASSING = ("activations", "logits", "update", "gathered", "predictions", "generation")
# Of a layer's activations, by Unsloth's tables of the longest rows for Llama 8B and 70B.
_LEFT_BY_UNSLOTH = 0.8
_TOKENS_A_CHUNK = 256  # of a fused loss
_LOGITS_A_CHUNK = 2**25  # of our own


@dataclass(frozen=True)
class Estimate:
    phases: Mapping[Phase, Mapping[str, int]]  # the tensors at the peak of each
    least_overhead: int
    usual_overhead: int  # with all that is cached or paged in, if there is room for it
    ram: int  # that the run moves off the GPU

    @cached_property
    def peak_at(self) -> Phase:
        return max(self.phases, key=lambda phase: sum(self.phases[phase].values()))

    @property
    def tensors(self) -> Mapping[str, int]:
        return self.phases[self.peak_at]

    @property
    def needed(self) -> int:
        """With less, the run dies."""
        return sum(self.tensors.values()) + self.least_overhead

    @property
    def footprint(self) -> int:
        """What nvidia-smi shows on a card with room to spare."""
        return sum(self.tensors.values()) + self.usual_overhead

    def fits_easily(self, free: float) -> bool:
        return self.footprint <= NEAR * free

    def total(self, free: int) -> int:
        return max(self.needed, min(self.footprint, free))

    def parts(self, free: int) -> dict[str, int]:
        return {**self.tensors, "overhead": self.total(free) - sum(self.tensors.values())}

    def describe(self, free: int) -> str:
        return ", ".join(f"{name} {size(n)}" for name, n in self.parts(free).items() if n)


def estimate(
    plan: RunPlan, length: int, config: Mapping[str, Any], step: Step, trace: Trace, extra: int = 0
) -> Estimate:
    """For rows of `length`. `extra` is of frozen weights that the trace took to be quantized."""
    run = _Run(plan, length, config, step, trace, extra)
    moments: dict[Phase, list[Parts]] = {
        "training": [*run.training(), *run.generation()],
        "evaluation": list(run.evaluation()),
        "loading": [run.loading()],
        "saving": [run.saving()],
    }
    phases = {
        phase: {name: int(n) for name, n in max(found, key=lambda p: sum(p.values())).items()}
        for phase, found in moments.items()
        if found
    }
    every = [parts for found in moments.values() for parts in found]
    passing = max(sum(parts.get(name, 0) for name in _PASSING) for parts in every)
    if not plan.gpus:
        overhead = _PYTHON + int(0.08 * max(sum(parts.values()) for parts in every))
        return Estimate(phases, overhead, overhead, 0)
    context = CONTEXT + _COLLECTIVES * (plan.hardware.world_size > 1)
    fragmented = _FRAGMENTED_IF_EXPANDABLE if plan.expands_segments else _FRAGMENTED
    cached = _CACHED
    if plan.uses_unsloth:  # its published limits leave room for no more
        fragmented = cached = _FRAGMENTED_IF_EXPANDABLE
    return Estimate(
        phases,
        least_overhead=int(context + fragmented * passing),
        usual_overhead=int(context + cached * passing + run.held.paged),
        ram=int(run.in_ram()),
    )


class _Run:
    def __init__(
        self,
        plan: RunPlan,
        length: int,
        config: Mapping[str, Any],
        step: Step,
        trace: Trace,
        extra: int,
    ):
        self.plan, self.config, self.step, self.trace = plan, config, step, trace
        self.prompt = length
        self.length = length + (plan.generation.max_new_tokens.value if plan.generation else 0)
        self.rows = plan.batch_size.value * plan.sequences_a_row
        self.layers = self._size("num_hidden_layers", "n_layer")
        self.heads = self._size("num_attention_heads", "n_head")
        self.vocabulary = self._size("vocab_size")
        held = on_each_gpu(plan, trace, self._size("hidden_size", "n_embd"))
        self.held = held._replace(
            frozen=held.frozen * (1 + extra / (trace["model"]["frozen"] or 1))
        )
        is_half = step["model"]["precision"] != "float32" or step["weights"] != "float32"
        self.number = 2 if is_half else 4  # bytes
        self.vllm = 0.0
        if (generation := plan.generation) and generation.vllm == "colocate" and plan.gpus:
            self.vllm = generation.vllm_share.value * (plan.gpus[0].total or 0)

    def _size(self, *keys: str) -> int:
        return next((self.config[k] for k in keys if isinstance(self.config.get(k), int)), 0)

    def _resting(self, gradients: float = 0, **more: float) -> Parts:
        held, generation = self.held, self.plan.generation
        parts = {"weights": held.frozen + held.trained, "gradients": gradients}
        if self.plan.lora:
            parts = {"weights": held.frozen, "adapter": held.trained + gradients}
        parts |= {"optimizer": held.optimizer, "activations": 0, "logits": 0}
        more = {"reference": held.reference, "buckets": held.buckets, **more}
        if generation and not generation.vllm_sleeps:
            more.setdefault("vllm", self.vllm)
        return parts | {name: amount for name, amount in more.items() if amount}

    def _batch(self, moment: Moment, rows: int, length: int, with_logits: float) -> Parts:
        """Memory is linear in tokens. The trace's rows are the longest, so eager's errs upwards."""
        each = 1 / self.step["length"]
        return {
            "activations": moment["fixed"] + moment["activations"] * each * rows * length,
            "logits": moment["logits"] * each * with_logits,
            "gathered": self.held.gathered[2 if moment["logits"] else 1],
        }

    def _with_logits(self, tokens: int, is_chunked: bool) -> float:
        """How many tokens have their logits at one time."""
        plan, families = self.plan, self.plan.fused_families
        if plan.scores_rows:
            return 0
        if plan.is_lean:
            chunk = _LOGITS_A_CHUNK / (self.vocabulary or 1)
            return min(tokens, chunk) if self.trace["may_chunk_loss"] else tokens
        is_chunked &= families is None or self.config.get("model_type") in families
        return min(tokens, _TOKENS_A_CHUNK) if is_chunked or plan.uses_unsloth else tokens

    def _sdpa(self, rows: int, length: int) -> tuple[float, float]:
        """What it adds to flash attention in a layer: bytes that it keeps, and at its peak."""
        plan, config = self.plan, self.config
        is_sdpa = self.step["model"]["attention"] in (None, "sdpa") and not self.trace["is_eager"]
        if not is_sdpa or plan.uses_unsloth:
            return 0, 0
        slides = length > (self._size("sliding_window") or length)
        slides &= config.get("use_sliding_window") is not False
        if plan.is_lean:  # its rows share a mask, and only for a window
            rows = 1
        if slides or (not plan.is_lean and (rows > 1 or plan.fills_rows)):
            mask = rows * length**2
            return self.number * mask, (self.number + 1) * mask
        # With no mask transformers asks for grouped-query attention. Before Ampere, and in
        # float32, only the math kernel has that, and it keeps every score.
        is_grouped = 0 < self._size("num_key_value_heads") < self.heads
        has_flash = plan.hardware.has_bf16 and self.number == 2
        if is_grouped and plan.gpus and not has_flash and not plan.is_lean:
            scores = 4 * self.heads * length**2
            return scores, 3 * scores
        return 0, 0

    @property
    def _layer_inputs(self) -> float:
        """What checkpointing keeps of a batch."""
        return self.trace["layer_inputs"] * self.rows * self.length / self.step["length"]

    @property
    def _offloaded(self) -> float:
        """All the layers' inputs but those of the layer that runs and of the next."""
        plan = self.plan
        offloads = plan.offloads_activations or plan.uses_unsloth
        if not (offloads and plan.gradient_checkpointing.value and self.layers > 2):
            return 0
        return self._layer_inputs * (1 - 2 / self.layers)

    def training(self) -> Iterator[Parts]:
        plan, trace, held, sharding = self.plan, self.trace, self.held, self.plan.sharding
        checkpoints = plan.gradient_checkpointing.value
        trained = plan.generation.max_new_tokens.value if plan.generation else self.length
        with_logits = self._with_logits(self.rows * trained, plan.chunked_loss)
        kept, at_peak = self._sdpa(self.rows, self.length)
        kept = 0 if checkpoints else kept * (self.layers - 1)
        # FSDP1 hooks the inputs of a layer with frozen weights. Reentrant checkpointing makes those
        # leaves, which then stay, with their gradients, until the backward pass ends.
        leaks = sharding and sharding.is_flat and plan.lora and plan.is_reentrant and checkpoints
        in_layer = at_peak + (self._layer_inputs if leaks else 0)
        accumulates = plan.gradient_accumulation_steps.value > 1
        for moment in trace["training"]:
            parts = self._batch(moment, self.rows, self.length, with_logits)
            parts["activations"] += kept + (0 if moment["logits"] else in_layer)
            if plan.splits_layers and not checkpoints:
                parts["activations"] /= max(len(plan.gpus), 1)
            done = moment["gradients"] / (trace["model"]["trained"] or 1)
            # Layers that have their gradients have let their inputs go.
            parts["activations"] = max(parts["activations"] - self._offloaded * (1 - done), 0)
            parts["activations"] *= _LEFT_BY_UNSLOTH if plan.uses_unsloth and plan.lora else 1
            yield self._resting(held.gradients * (1 if accumulates else done), **parts)
        earlier = held.gradients * accumulates
        yield self._resting(earlier, gathered=held.gathered[0])
        yield self._resting(held.gradients, update=held.update)
        if plan.has_reference:  # its pass comes while the model's own is kept for the backward
            own = self._batch(trace["after_forward"], self.rows, self.length, with_logits)
            own["activations"] += kept - self._offloaded
            for parts in self._inference(self.rows, self.length, with_logits):
                parts |= {name: parts[name] + own[name] for name in ("activations", "logits")}
                yield self._resting(earlier, **parts)

    def _inference(self, rows: int, length: int, with_logits: float) -> Iterator[Parts]:
        at_peak = self._sdpa(rows, length)[1]
        for moment in self.trace["inference"]:
            parts = self._batch(moment, rows, length, with_logits)
            parts["activations"] += 0 if moment["logits"] else at_peak
            yield parts

    def generation(self) -> Iterator[Parts]:
        plan, generation = self.plan, self.plan.generation
        if generation is None or generation.vllm == "server":
            return
        if generation.vllm:
            yield self._resting(vllm=self.vllm)
            return
        rows = generation.rows or self.rows * plan.gradient_accumulation_steps.value
        width = self._size("head_dim") or self._size("hidden_size", "n_embd") // (self.heads or 1)
        heads = self._size("num_key_value_heads") or self.heads
        number = 4 if self.step["weights"] == "float32" or plan.upcasts == "all" else 2
        # The keys and values of every layer, and one layer's again as it grows.
        cache = rows * (self.layers + 1) * 2 * heads * width * number
        # ZeRO-3 and FSDP gather the whole model to generate.
        whole = bytes_of(self.trace["model"]) if plan.sharding and plan.sharding.stage == 3 else 0
        for tokens, length in ((self.prompt, self.prompt), (self.length, 1)):
            for parts in self._inference(rows, length, rows):
                yield self._resting(**parts | {"generation": cache * tokens, "gathered": whole})

    def _predictions(self) -> tuple[float, float]:
        """The bytes that the metrics keep of one row, and the rows that the GPU holds at once."""
        evaluation = self.plan.evaluation
        if not (evaluation and evaluation.keeps_logits and evaluation.rows):
            return 0, 0
        each_token = evaluation.kept_bytes_a_token
        if each_token is None:  # accelerate returns them in float32 under mixed precision
            is_mixed = self.step["model"]["precision"] != "float32"
            each_token = self.vocabulary * (4 if is_mixed else self.number)
        # Every process gathers those of all the others.
        each_step = evaluation.batch_size.value * self.plan.hardware.world_size
        steps = evaluation.accumulation_steps.value or evaluation.rows
        length = 1 if self.plan.scores_rows else evaluation.length or self.length
        return each_token * length, min(evaluation.rows, steps * each_step)

    def evaluation(self) -> Iterator[Parts]:
        if (evaluation := self.plan.evaluation) is None:
            return
        rows = min(evaluation.batch_size.value, evaluation.rows or evaluation.batch_size.value)
        length = evaluation.length or self.length
        is_chunked = evaluation.chunked_loss and not evaluation.keeps_logits
        tokens = rows * self.plan.sequences_a_row * length
        with_logits = tokens if evaluation.keeps_logits else self._with_logits(tokens, is_chunked)
        each_row, kept = self._predictions()
        for parts in self._inference(rows * self.plan.sequences_a_row, length, with_logits):
            yield self._resting(**parts, predictions=each_row * max(kept - rows, 0))
        # Each batch is joined to those before it, which makes a second copy of them all.
        yield self._resting(predictions=2 * each_row * kept)

    def in_ram(self) -> float:
        evaluation, (each_row, kept) = self.plan.evaluation, self._predictions()
        rows = evaluation.rows or 0 if evaluation else 0
        predictions = each_row * rows * (2 if kept < rows else 1)
        return (predictions + self._offloaded) * self.plan.hardware.processes

    def loading(self) -> Parts:
        plan, trace, sharding = self.plan, self.trace, self.plan.sharding
        weights = self.held.frozen + self.held.trained
        is_quantized = self.step["model"]["quantization"] is not None
        if sharding and (sharding.stage < 3 or (sharding.loads_whole and is_quantized)):
            if sharding.library.value == "deepspeed" or is_quantized:
                weights = max(weights, bytes_of(trace["model"]))
            if sharding.library.value == "deepspeed" and plan.trains_in_float32:
                weights += 2 * trace["model"]["trained_parameters"]  # until DeepSpeed casts them
        if self.step["upcasts"] == "experts":  # these two are float32 too, until they are cast back
            weights += trace["embedding"]["frozen"] + trace["head"]["frozen"]
        # A weight is there twice while it is cut, cast or, if it is in a layer, quantized.
        staged = trace["largest_weight"]
        if not (sharding or self.step["upcasts"] or (plan.trains_in_float32 and not plan.lora)):
            staged = min(staged, trace["layer"]["frozen"]) if is_quantized else 0
        return dict.fromkeys(self._resting(), 0) | {"weights": weights, "staging": 2 * staged}

    def saving(self) -> Parts:
        """Shards are gathered a layer at a time, in float32 at the most, and go to RAM."""
        trace = self.trace
        units = (trace["layer"], trace["embedding"], trace["head"])
        largest = max(unit["frozen"] + 4 * unit["trained_parameters"] for unit in units)
        return self._resting(gathered=2 * largest if self.held.gathered[2] else 0)
