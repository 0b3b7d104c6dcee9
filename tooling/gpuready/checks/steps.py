"""Will the run take enough steps to learn anything?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpuready.base.console import plural
from gpuready.checks.framework import check
from gpuready.data.scan import DataScan
from gpuready.findings import Finding, failed, passed, skipped, warned
from gpuready.plan.edits import more_steps
from gpuready.plan.run_plan import RunPlan, Setting


@check(
    "data.steps",
    title="The run has steps at a learning rate above 0",
    after=["data.files", "data.rows", "data.template", "data.length", "data.tokens", "data.split"],
)
def enough(plan: RunPlan, data: DataScan) -> Finding:
    totals = data.totals
    sequences = totals.sequences if totals and totals.complete else 0
    if not sequences and not plan.schedule.max_steps.value:
        return skipped("the number of rows is unknown")
    batch, processes = plan.batch_size, plan.hardware.world_size
    if plan.drops_last_batch and 0 < sequences < batch.value * processes:
        detail = (
            f"a batch takes {batch.value * processes:,} rows and there are {sequences:,}; the"
            " trainer drops a batch that is not full"
        )
        return failed("run.too-few-steps", detail, "add rows, or use a smaller batch", batch.where)
    return _judge(plan, sequences)


def counted_steps(plan: RunPlan, findings: Sequence[Finding]) -> int | None:
    """For a check that comes later in the list. None if they are unknown."""
    counted = (finding.figures["steps"] for finding in findings if "steps" in finding.figures)
    return next(counted, plan.schedule.max_steps.value)


def _judge(plan: RunPlan, rows: int) -> Finding:
    steps, setting = plan.steps(rows), plan.schedule.warmup
    warmup = plan.schedule.warmup_steps(steps)
    finding = passed(
        plural(steps, "optimizer step") + (f", {warmup:,} of them warm-up" if warmup else "")
    )
    if warmup and steps == 1:
        detail = "the run's only step is at the warm-up's learning rate of 0, so no weight changes"
        fix = f"set {setting.key} to 0, or {more_steps(plan)}"
        finding = failed("run.too-few-steps", detail, fix, setting.where)
    elif warmup >= steps:
        detail = (
            f"the warm-up takes {warmup:,} steps and the run {steps:,}, so the learning rate is"
            " never reached"
        )
        shorter = 0.1 if setting.value < 1 else steps // 10
        fix = f"set {setting.key} to {shorter}, or {more_steps(plan)}"
        # This scheduler then divides by zero at the last step.
        report = (
            failed if warmup == steps and plan.schedule.scheduler.value == "polynomial" else warned
        )
        finding = report("run.too-few-steps", detail, fix, setting.where)
    one_epoch = replace(
        plan.schedule, epochs=plan.schedule.epochs.to(1), max_steps=Setting(None, "")
    )
    each_epoch = replace(plan, schedule=one_epoch).steps(rows)
    epochs = {"epochs": steps / each_epoch} if each_epoch else {}
    return replace(finding, figures={"steps": steps, **epochs})
