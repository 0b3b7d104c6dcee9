"""Is the recipe valid, and can this GPU do what it asks?"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gpuready.base.commands import short_path
from gpuready.checks.framework import check
from gpuready.checks.gpu import CPU_RUN
from gpuready.facts import Facts
from gpuready.findings import Finding, failed, passed, skipped
from gpuready.machine.gpu import Pair, dotted
from gpuready.machine.target import Target
from gpuready.plan.precision import overflows_fp16
from gpuready.plan.run_plan import Need, Setting


@check("config.recipe", title="The config file is valid")
def recipe(facts: Facts) -> Iterable[Finding]:
    loaded = facts.project.loaded
    assert loaded is not None
    return loaded.problems or [passed(f"{short_path(loaded.path)} is valid")]


def _demands(facts: Facts) -> Iterator[tuple[Setting[object], str, Pair, str]]:
    """Each setting that not every GPU has, its name, the capability it needs, and a way out."""
    plan = facts.plan
    edits, quantization = plan.edits, plan.quantization
    if plan.precision.value == "bfloat16" and not plan.hardware.has_bf16:
        overflows = overflows_fp16(facts.inputs.model_config())
        yield plan.precision, "bf16", (8, 0), f"set {edits.float32 if overflows else edits.float16}"
    if bits := quantization.bits.value:
        yield quantization.bits, f"{bits}-bit loading", (6, 0), f"set {edits.unquantized}"
        compute = quantization.compute_dtype
        if compute.value == "bfloat16" and not compute.is_default and compute != plan.precision:
            yield compute, "bfloat16", (8, 0), f"set {compute.key}: float16"
    for need in plan.needs:
        if need.capability and not _goes_without(facts, need):
            yield need.setting, need.name, need.capability, need.way_out


def _goes_without(facts: Facts, need: Need) -> bool:
    if not need.is_optional or facts.plan.hardware.is_elsewhere:
        return False
    known = isinstance(facts.target_or_error, Target)
    return not known or not any(name in facts.environment.packages for name in need.packages)


@check("config.gpu", title="The GPU supports the run's settings", needs=["config.recipe"])
def suits_gpu(facts: Facts) -> Iterable[Finding]:
    if not facts.on_gpu and not facts.options.for_gpu:
        return [CPU_RUN]
    oldest = min(facts.plan.gpus, key=lambda gpu: gpu.capability or (0, 0), default=None)
    if oldest is None or oldest.capability is None:
        return [skipped("there is no usable GPU")]
    has = f"the {oldest.name} has {dotted(oldest.capability)}"
    findings = [
        failed(
            "config.unsupported-on-gpu",
            f"{name} needs capability {dotted(needed)}; {has}",
            way_out,
            setting.where,
        )
        for setting, name, needed, way_out in _demands(facts)
        if oldest.capability < needed
    ]
    return findings or [
        _flash_attention(facts) or passed(f"the {oldest.name} supports these settings")
    ]


def _flash_attention(facts: Facts) -> Finding | None:
    """Other trainers' packages are judged with their stack."""
    plan = facts.plan
    if plan.attention.value != "flash_attention_2" or not isinstance(facts.target_or_error, Target):
        return None
    if facts.trainer or "flash-attn" in facts.environment.packages:
        return None
    detail = "the run asks for flash attention 2, and flash-attn is not installed"
    fix = f"set {plan.edits.sdpa}, which needs no package"
    return failed("stack.missing", detail, fix, plan.attention.where)
