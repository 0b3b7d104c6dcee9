"""Will a step fit in memory, and if not, with what change would it?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from gpuready.base.console import size
from gpuready.recipe.schema import Recipe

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


def savings(recipe: Recipe) -> Iterator[Recipe]:
    """Ever smaller runs. Those that leave the result as it was come first."""
    if not recipe.training.gradient_checkpointing:
        yield (
            recipe := replace(
                recipe, training=replace(recipe.training, gradient_checkpointing=True)
            )
        )
    batch = recipe.training.per_device_train_batch_size
    effective = batch * recipe.training.gradient_accumulation_steps
    while batch > 1:
        batch = max(size for size in range(1, batch // 2 + 1) if effective % size == 0)
        training = replace(
            recipe.training,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=effective // batch,
        )
        yield (recipe := replace(recipe, training=training))
    if not recipe.quantization.load_in_4bit:
        yield replace(recipe, quantization=replace(recipe.quantization, load_in_4bit=True))


def changes(before: Recipe, after: Recipe) -> list[str]:
    """As the lines of the recipe to set."""
    return [
        f"{section}.{key}: {str(value).lower()}"
        for section in ("training", "quantization")
        for key in getattr(after, section).__struct_fields__
        if (value := getattr(getattr(after, section), key))
        != getattr(getattr(before, section), key)
    ]
