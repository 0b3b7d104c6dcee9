"""Can the config be read, will its trainer take it, and can this GPU do what it asks?"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gpuready.checks.framework import CPU_RUN, check
from gpuready.findings import Finding, failed, not_applicable, passed, skipped
from gpuready.machine.gpu import Pair, dotted
from gpuready.plan.precision import overflows_fp16
from gpuready.plan.run_plan import Need, RunPlan, Setting
from gpuready.trainers.trainer import Reading, Trainer


@check("config.recipe", title="The config file is valid")
def valid(reading: Reading) -> Iterable[Finding]:
    return reading.problems or [
        passed(reading.summary) if reading.plan else not_applicable("there is no config")
    ]


@check("config.keys", title="The trainer knows every key", needs=["config.recipe"])
def keys(trainer: Trainer) -> Iterable[Finding]:
    return trainer.judge_keys()


@check("config.options", title="The trainer takes these settings together", needs=["config.recipe"])
def together(reading: Reading) -> Iterable[Finding]:
    return reading.conflicts or [passed("no two settings are known to clash")]


@check("config.gpu", title="The GPU supports the run's settings")
def suits_gpu(plan: RunPlan, trainer: Trainer, on_gpu: bool) -> Iterable[Finding]:
    if not on_gpu and not plan.gpus:
        return [CPU_RUN]
    oldest = min(plan.gpus, key=lambda gpu: gpu.capability or (0, 0), default=None)
    if oldest is None or oldest.capability is None:
        return [skipped("there is no usable GPU")]
    has = f"the {oldest.name} has {dotted(oldest.capability)}"
    return [
        failed(
            "config.unsupported-on-gpu",
            f"{name} needs capability {dotted(needed)}; {has}",
            way_out,
            setting.where,
        )
        for setting, name, needed, way_out in _demands(plan, trainer)
        if oldest.capability < needed
    ] or [passed(f"the {oldest.name} supports these settings")]


def _demands(plan: RunPlan, trainer: Trainer) -> Iterator[tuple[Setting[object], str, Pair, str]]:
    """Each setting that not every GPU has, its name, the capability it needs, and a way out."""
    edits, quantization = plan.edits, plan.quantization
    if plan.precision.value == "bfloat16" and not plan.hardware.has_bf16:
        overflows = overflows_fp16(trainer.model_config())
        yield plan.precision, "bf16", (8, 0), f"set {edits.float32 if overflows else edits.float16}"
    if bits := quantization.bits.value:
        yield quantization.bits, f"{bits}-bit loading", (6, 0), f"set {edits.unquantized}"
        compute = quantization.compute_dtype
        if compute.value == "bfloat16" and not compute.is_default and compute != plan.precision:
            yield compute, "bfloat16", (8, 0), f"set {compute.key}: float16"
    for need in plan.needs:
        if need.capability and not _goes_without(need, plan, trainer):
            yield need.setting, need.name, need.capability, need.way_out


def _goes_without(need: Need, plan: RunPlan, trainer: Trainer) -> bool:
    if not need.is_optional or plan.hardware.is_elsewhere:
        return False
    environment = trainer.environment()
    return not environment or not any(name in environment.packages for name in need.packages)
