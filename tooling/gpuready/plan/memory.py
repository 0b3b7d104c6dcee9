"""Will a step fit in memory, and if not, with what change would it?"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpuready.base.console import size
from gpuready.model.layers import (
    ALL_LINEAR,
    Shapes,
    adaptable,
    adapter_parameters,
    is_quantized_on_loading,
    targeted,
)
from gpuready.plan.run_plan import Lora, RunPlan, Setting

# Estimates, not measurements: a CUDA context with cuBLAS's workspaces, or Python with torch
# loaded, and then what the allocator holds but cannot use.
_FIXED_OVERHEAD = 3 * 2**28
_FRAGMENTATION = 0.08
_SHRINKS_WEIGHTS = "offload|use_kt|quant|gptq|device_map|memory|plugins|init_kwargs"


@dataclass(frozen=True)
class Estimate:
    tensors: dict[str, int]

    @property
    def parts(self) -> dict[str, int]:
        overhead = _FIXED_OVERHEAD + int(_FRAGMENTATION * sum(self.tensors.values()))
        return {**self.tensors, "overhead": overhead}

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def describe(self) -> str:
        return ", ".join(f"{name} {size(amount)}" for name, amount in self.parts.items() if amount)


def tensor_budget(memory: float) -> float:
    return (memory - _FIXED_OVERHEAD) / (1 + _FRAGMENTATION)


def least_for_weights(plan: RunPlan, shapes: Shapes) -> int:
    """On one device that holds the whole model."""
    whole = 4 if (plan.weights_dtype or plan.precision.value) == "float32" else 2
    bits = plan.quantization.bits.value
    return int(
        sum(
            math.prod(shape)
            * (bits / 8 if bits and is_quantized_on_loading(name, shape) else whole)
            for name, shape in shapes.items()
        )
    )


def trained_parameters(plan: RunPlan, shapes: Shapes) -> int:
    """The least, where the plan does not say which they are."""
    if plan.lora is None:
        is_whole = plan.adapter == "full" and not plan.unmodelled
        return sum(map(math.prod, shapes.values())) if is_whole else 0
    lora, layers = plan.lora, adaptable(shapes)
    saved = targeted(lora.modules_to_save.value, shapes) if lora.modules_to_save else {}
    whole = sum(math.prod(layers[name]) for names in saved.values() for name in names)
    return adapter_parameters(lora.targets.value, lora.rank.value, shapes) + whole


def least_on_each_gpu(plan: RunPlan, shapes: Shapes) -> int:
    """A bound that needs no trace: weights, and a trained model's gradients in half precision."""
    keys = " ".join(setting.key for setting in plan.unmodelled)
    sharding = plan.sharding
    if re.search(_SHRINKS_WEIGHTS, keys) or (sharding and sharding.offloads_weights):
        return 0
    stage = 3 if re.search("parallel|shard", keys) else sharding.stage if sharding else 0
    gradients = 0 if plan.lora or stage >= 2 else 2 * trained_parameters(plan, shapes)
    if sharding and sharding.library.value == "deepspeed":
        plan = replace(plan, weights_dtype=None)
    weights = least_for_weights(plan, shapes)
    return (weights // plan.hardware.world_size if stage == 3 else weights) + gradients


def offloaded_bytes(plan: RunPlan, shapes: Shapes) -> int:
    """What one node keeps in RAM: float32 weights, gradients and Adam's two moments."""
    sharding = plan.sharding
    if not sharding or not sharding.offloads_optimizer:
        return 0
    weights = least_for_weights(plan, shapes) if sharding.offloads_weights and plan.lora else 0
    return (16 * trained_parameters(plan, shapes) + weights) // plan.hardware.nodes


def bytes_written(plan: RunPlan, shapes: Shapes, written: int, present: int = 0) -> int:
    """The most that the run adds to the disk, if it writes that many checkpoints."""
    weight = 4 if plan.lora or plan.trains_in_float32 or plan.weights_dtype == "float32" else 2
    moments = 2 if "8bit" in plan.optimizer.value else 2 * weight
    checkpoint = weight + moments
    if plan.saving.only_model and plan.saving.only_model.value:
        checkpoint = weight
    elif plan.sharding and "8bit" not in plan.optimizer.value:
        checkpoint = 14 if plan.sharding.library.value == "deepspeed" else 12  # all in float32
    limit = plan.saving.limit.value
    kept = min(written, max(limit - present, 0)) if limit else written
    # A checkpoint is written before the oldest goes, and the result after that.
    return trained_parameters(plan, shapes) * (
        kept * checkpoint + (checkpoint if written > kept else weight)
    )


# What `Edits.lora` asks for.
_USUAL_LORA = Lora(
    rank=Setting(16, ""),
    alpha=Setting(32.0, ""),
    dropout=Setting(0.05, ""),
    targets=Setting(ALL_LINEAR, ""),
)


class SmallerRun(NamedTuple):
    plan: RunPlan
    edits: str  # the lines to set for it
    length: int | None = None  # if its rows are cut shorter


def smaller_runs(plan: RunPlan, length: int = 0, shortest: int = 1) -> Iterator[SmallerRun]:
    """Ever smaller runs. Those that leave the result as it was come first, and cut rows last."""
    edits: dict[str, str] = {}

    def run(shorter: int | None = None) -> SmallerRun:
        lines = (line for edit in edits.values() for line in edit.split(" and "))
        last_of_each_key = {line.partition(":")[0]: line for line in lines}
        return SmallerRun(plan, " and ".join(last_of_each_key.values()), shorter)

    if plan.edits.half_weights and plan.weights_dtype == "float32" and plan.hardware.has_bf16:
        quantization = replace(plan.quantization, compute_dtype=plan.precision)
        plan = replace(plan, weights_dtype="bfloat16", quantization=quantization)
        edits["weights"] = plan.edits.half_weights or ""
        yield run()
    if not plan.gradient_checkpointing.value:
        plan = replace(plan, gradient_checkpointing=plan.gradient_checkpointing.to(True))
        edits["checkpointing"] = plan.edits.checkpointing
        yield run()
    rows = plan.batch_size.value * plan.gradient_accumulation_steps.value
    while (batch := plan.batch_size.value) > 1:
        plan = plan.with_batch(max(n for n in range(1, batch // 2 + 1) if rows % n == 0))
        for setting in (plan.batch_size, plan.gradient_accumulation_steps):
            edits[setting.key] = f"{setting.key}: {setting.value}"
        yield run()
    if plan.lora is None and plan.edits.lora:
        edits["lora"], plan = plan.edits.lora, replace(plan, lora=_USUAL_LORA)
        yield run()
    if plan.lora and plan.quantization.bits.value != 4:
        quantization = replace(plan.quantization, bits=plan.quantization.bits.to(4))
        plan, edits["4-bit"] = replace(plan, quantization=quantization), plan.edits.four_bit
        yield run()
    while length > shortest:
        length = 1 << (length - 1).bit_length() - 1  # the power of two below it
        edits["length"] = f"{plan.max_seq_length.key}: {length}"
        yield run(length)
