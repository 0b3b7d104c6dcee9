"""Is the recipe valid, and can this GPU do what it asks?"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from gpuready.base.commands import short_path
from gpuready.checks.facts import Facts
from gpuready.checks.framework import check
from gpuready.checks.gpu import CPU_RUN
from gpuready.findings import Finding, failed, passed, skipped
from gpuready.machine.gpu import Pair, dotted
from gpuready.machine.target import Target

if TYPE_CHECKING:
    from gpuready.recipe.schema import Recipe


@check("config.recipe")
def recipe(facts: Facts) -> Iterable[Finding]:
    loaded = facts.project.loaded
    assert loaded is not None
    return loaded.problems or [passed(f"{short_path(loaded.path)} is valid")]


def _demands(recipe: Recipe) -> Iterator[tuple[str, str, Pair, str]]:
    """Each setting that not every GPU has: its key, name, capability and alternative."""
    if recipe.training.bf16:
        yield "training.bf16", "bf16", (8, 0), "replace it with fp16: true"
    if recipe.quantization.load_in_4bit:
        yield "quantization.load_in_4bit", "4-bit loading", (6, 0), "set it to false"
        if recipe.quantization.bnb_4bit_compute_dtype == "bfloat16":
            yield "quantization.bnb_4bit_compute_dtype", "bfloat16", (8, 0), "set it to float16"
    if recipe.model.attn_implementation == "flash_attention_2":
        yield "model.attn_implementation", "flash attention 2", (8, 0), "set it to sdpa"


@check("config.gpu", needs=["config.recipe"])
def suits_gpu(facts: Facts) -> Iterable[Finding]:
    if not facts.on_gpu and not facts.options.for_gpu:
        return [CPU_RUN]
    oldest = min(facts.planned_gpus, key=lambda gpu: gpu.capability or (0, 0), default=None)
    if oldest is None or oldest.capability is None:
        return [skipped("there is no usable GPU")]
    has = f"the {oldest.name} has {dotted(oldest.capability)}"
    findings = [
        failed(
            "config.unsupported-on-gpu",
            f"{name} needs capability {dotted(needed)}; {has}",
            fix,
            facts.recipe_place(key),
        )
        for key, name, needed, fix in _demands(facts.recipe)
        if oldest.capability < needed
    ]
    return findings or [
        _flash_attention(facts) or passed(f"the {oldest.name} supports these settings")
    ]


def _flash_attention(facts: Facts) -> Finding | None:
    if facts.recipe.model.attn_implementation != "flash_attention_2" or not isinstance(
        facts.target_or_error, Target
    ):
        return None
    if "flash-attn" in facts.environment.packages:
        return None
    detail = "the recipe asks for flash attention 2, and flash-attn is not installed"
    return failed(
        "stack.missing",
        detail,
        "set it to sdpa, which needs no package",
        facts.recipe_place("model.attn_implementation"),
    )
