"""Will a step fit in memory, and if not, with what change would it?"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpuready.base.console import size
from gpuready.model.layers import is_quantized_on_loading
from gpuready.run.plan import RunPlan

# Estimates, not measurements: a CUDA context with cuBLAS's workspaces, or Python with torch
# loaded, and then what the allocator holds but cannot use.
_FIXED_OVERHEAD = 3 * 2**28
_FRAGMENTATION = 0.08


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
        return ", ".join(f"{name} {size(amount)}" for name, amount in self.parts.items())


def tensor_budget(memory: float) -> float:
    return (memory - _FIXED_OVERHEAD) / (1 + _FRAGMENTATION)


def least_for_weights(plan: RunPlan, shapes: Mapping[str, tuple[int, ...]]) -> int:
    whole = 4 if plan.precision.value == "float32" else 2
    bits = plan.quantization.bits.value
    return int(
        sum(
            math.prod(shape)
            * (bits / 8 if bits and is_quantized_on_loading(name, shape) else whole)
            for name, shape in shapes.items()
        )
    )


class SmallerRun(NamedTuple):
    plan: RunPlan
    edits: str  # the lines to set for it
    length: int | None = None  # if its rows are cut shorter


def smaller_runs(plan: RunPlan, length: int = 0, shortest: int = 1) -> Iterator[SmallerRun]:
    """Ever smaller runs. Those that leave the result as it was come first, and cut rows last."""
    edits: dict[str, str] = {}

    def run(shorter: int | None = None) -> SmallerRun:
        return SmallerRun(plan, " and ".join(edits.values()), shorter)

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
    if plan.quantization.bits.value != 4:
        quantization = replace(plan.quantization, bits=plan.quantization.bits.to(4))
        plan, edits["4-bit"] = replace(plan, quantization=quantization), plan.edits.four_bit
        yield run()
    while length > shortest:
        length = 1 << (length - 1).bit_length() - 1  # the power of two below it
        edits["length"] = f"{plan.max_seq_length.key}: {length}"
        yield run(length)
