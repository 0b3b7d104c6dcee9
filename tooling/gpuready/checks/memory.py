"""Does the run fit in memory, and if not, with what change would it?"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from gpuready.base.console import size
from gpuready.base.errors import UserError
from gpuready.checks.framework import check
from gpuready.checks.proof import QUICK
from gpuready.checks.rows import with_rows
from gpuready.findings import Finding, Place, failed, passed, skipped, skipped_for, warned
from gpuready.machine.host import Host
from gpuready.model.files import ModelFiles
from gpuready.plan.estimate.pace import duration
from gpuready.plan.estimate.work import Unknown
from gpuready.plan.hardware import Hardware
from gpuready.plan.memory import least_on_each_gpu
from gpuready.plan.peak import CONTEXT, NEAR, Estimate
from gpuready.plan.run_plan import RunPlan, Setting, Sharding
from gpuready.plan.sizing import Fit, Rows, Sizing
from gpuready.plan.smaller import smaller_runs
from gpuready.trainers.trainer import Trainer

_TITLE = "The run fits in memory"
_LARGER = "use a smaller model or more memory"
_NO_POOLING = ", without which cards do not pool their memory"
_FSDP = Sharding(library=Setting("fsdp", ""), stage=3)


@check("run.memory", title=_TITLE, after=["gpu.free", "config.gpu"])
def weights_fit(plan: RunPlan, model: ModelFiles, host: Host) -> Finding:
    """What `--quick` can say without a trace."""
    free = _free_memory(plan, host)
    return (_weights_too_large(plan, model, free) if free else None) or QUICK


# Missing data or weights do not keep a user from asking what would fit.
@check(
    "run.memory",
    title=_TITLE,
    needs=["stack.installed"],
    after=["config.gpu", "stack.versions", "gpu.free"],
    unless_failed=["model.targets"],
    slow=True,
)
def fits(
    plan: RunPlan, trainer: Trainer, host: Host, sizing: Sizing, findings: Sequence[Finding]
) -> Finding:
    # It is no prerequisite, since trying the stack takes as long as the trace.
    for tried in (finding for finding in findings if finding.id == "stack.works"):
        if tried.blocked_by or tried.status in ("fail", "error"):
            return skipped_for(tried.blocked_by or tried.code or tried.id)
    try:
        model = sizing.model
        model.config  # noqa: B018  # raises, if it cannot be read
    except UserError as error:
        return skipped_for(error.code) if error.code else skipped(error.message, error.fix)
    if not (free := _free_memory(plan, host)):
        return skipped("the free memory is unknown")
    plan, rows = with_rows(plan, trainer.scan(plan), findings)
    if "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""):
        plan = replace(
            plan, expands_segments=plan.expands_segments or not plan.hardware.is_elsewhere
        )
    try:
        plan, memory = _measure(sizing, plan, rows, free)
    except Unknown as obstacle:
        least = _least(plan, model)
        bound = f"; it is at least {size(least)} of {size(free)} {_where(plan)}" if least else ""
        return _weights_too_large(plan, model, free) or skipped(f"{obstacle}{bound}")
    figures = {
        "total": memory.total(free),
        "needed": memory.needed,
        "available": free,
        "length": rows.longest,
    }
    chosen = {"gradient_checkpointing": plan.gradient_checkpointing.value}
    finding = _judge(sizing, plan, rows, memory, free)
    if finding.status != "fail":
        finding = _beside_the_gpu(sizing, plan, memory, host) or finding
    return replace(
        finding,
        figures={"memory": memory.parts(free) | figures, "peak_at": memory.peak_at, **chosen},
    )


def _measure(sizing: Sizing, plan: RunPlan, rows: Rows, free: int) -> tuple[RunPlan, Estimate]:
    if unknown := sizing.unmodelled(plan):
        raise Unknown(f"memory is not modelled for {', '.join(unknown)}")
    if not rows.longest:
        raise Unknown(f"{plan.max_seq_length.key} sets no limit, and the rows are unread")
    plans = [plan, plan.without_checkpointing()] if plan.chooses_checkpointing else [plan]
    # The table of cards will ask what fits after each remedy, unless the run is tiny.
    logits = plan.batch_size.value * rows.traced * (sizing.model.config.get("vocab_size") or 0)
    is_tiny = 0 < _least(plan, sizing.model) < 2**30 and logits < 2**27
    if plan.hardware.is_elsewhere and not is_tiny:
        with_bf16 = replace(plan, hardware=Hardware.unnamed(has_bf16=True))
        plans += (run.plan for each in (plan, with_bf16) for run in sizing.rungs(each))
    sizing.trace(plans, rows)
    plan = sizing.settled(plan, rows, free)
    return plan, sizing.memory(plan, rows)


def _judge(sizing: Sizing, plan: RunPlan, rows: Rows, memory: Estimate, free: int) -> Finding:
    share, evaluation = f"{size(memory.total(free))} of {size(free)}", plan.evaluation
    what = f"{rows.longest:,} tokens a row need"
    if memory.peak_at == "evaluation" and evaluation:
        what = f"evaluation, with {evaluation.length:,} tokens a row, needs"
        if "predictions" in memory.tensors and evaluation.keeps_logits:
            keeps = (
                f"{evaluation.keeps_logits.key} keeps the predictions of {evaluation.rows:,} rows"
            )
            what = f"{keeps}, so evaluation needs"
    elif memory.peak_at != "training":
        what = f"{memory.peak_at} the model needs"
    detail = f"{what} {share} {_where(plan)}: {memory.describe(free)}"
    if memory.fits_easily(free):
        kind = "on each GPU" if len(plan.gpus) > 1 else "of VRAM" if plan.gpus else "of RAM"
        return passed(detail, gist=f"{share} {kind}, for rows of {rows.longest:,} tokens")
    fix, where = _remedy(sizing, plan, rows, free)
    if memory.needed > free:
        return failed("run.out-of-memory", detail, fix, where)
    if plan.optimizer.value.startswith("paged") and memory.footprint > free:
        detail += "; the optimizer will page to RAM, which is slow"
    return warned("run.out-of-memory", f"it may not fit: {detail}", fix, where)


def _beside_the_gpu(sizing: Sizing, plan: RunPlan, memory: Estimate, host: Host) -> Finding | None:
    """What must fit in the RAM, and in vLLM's share of the card."""
    if host.memory and not plan.hardware.is_elsewhere and memory.ram > NEAR * host.memory:
        detail = (
            f"what the run moves off the GPU needs {size(memory.ram)} of {size(host.memory)} RAM"
        )
        fix = "use a machine with more RAM"
        if plan.evaluation and plan.evaluation.keeps_logits:
            fix = f"reduce the logits with preprocess_logits_for_metrics, or {fix}"
        return (failed if memory.ram > host.memory else warned)("host.ram", detail, fix)
    if (generation := plan.generation) and generation.vllm == "colocate" and plan.gpus:
        share, total = generation.vllm_share, plan.gpus[0].total or 0
        # Unsloth's vLLM has the trainer's own weights.
        unsharded = replace(plan, sharding=None, weights_dtype="bfloat16", trained_names=())
        weights = least_on_each_gpu(unsharded, sizing.shapes)
        if weights > share.value * total and not plan.uses_unsloth:
            detail = f"{share.key} gives vLLM {size(int(share.value * total))}, and its copy of the"
            fix = f"raise {share.key}, or run vLLM as a server on another GPU"
            return failed(
                "run.out-of-memory", f"{detail} weights needs {size(weights)}", fix, share.where
            )
    return None


def _free_memory(plan: RunPlan, host: Host) -> int | None:
    if plan.gpus or plan.hardware.driver:
        return min((gpu.free or 0 for gpu in plan.gpus), default=None)
    return host.memory and host.memory // plan.hardware.processes


def _where(plan: RunPlan) -> str:
    smallest = min(plan.gpus, key=lambda gpu: gpu.free or 0, default=None)
    if smallest and plan.sharding and (count := plan.hardware.world_size) > 1:
        return f"on each of {count} {smallest.name}"
    return f"on the {smallest.name}" if smallest else "of RAM"


def _least(plan: RunPlan, model: ModelFiles) -> int:
    least = least_on_each_gpu(plan, model.weights.shapes)
    if "quantization_config" in model.config:  # packed tensors' shapes say nothing of their size
        return min(least, sum(model.weights.file_sizes.values()))
    return least


def _remedy(sizing: Sizing, plan: RunPlan, rows: Rows, free: int) -> tuple[str, tuple[Place, ...]]:
    """The best change that fits, and the best that is no worse and goes another way."""
    found = sizing.fitting(plan, rows, free, cuts=True)
    more = _more_cards(sizing, plan, rows, free)
    if (best := next(found, None)) is None:
        tight = sizing.fitting(plan, rows, int(free / NEAR), cuts=True)
        if fit := next((fit for fit in tight if fit.run.changes), None):
            only_just = f"{_describe(sizing, fit, rows, free)}; that only just fits, so better"
            return f"{only_just} {_LARGER}{more}", fit.run.where
        return _LARGER + more, plan.base_model.where
    alike = (fit for fit in found if fit.run.loss == best.run.loss)
    other = next((fit for fit in alike if not best.run.changes <= fit.run.changes), None)
    text = "; or ".join(_describe(sizing, fit, rows, free) for fit in (best, other) if fit)
    where = (*best.run.where, *(other.run.where if other else ()))
    return text + more, tuple(dict.fromkeys(where)) or plan.batch_size.where


def _describe(sizing: Sizing, fit: Fit, rows: Rows, free: int) -> str:
    time = sizing.time(fit.run, rows)
    text = f"set {fit.run.edits}, which needs {size(fit.memory.total(free))}"
    text += f" and about {duration(time.seconds)}" if time else ""
    caveats = sorted(change.caveat for change in fit.run.changes if change.caveat)
    return text + (f" ({'; '.join(caveats)})" if caveats else "")


def _more_cards(sizing: Sizing, plan: RunPlan, rows: Rows, free: int) -> str:
    """The fewest over which the run fits when it is sharded."""
    if not plan.gpus or not (plan.sharding or plan.edits.sharding):
        return ""
    sharded = replace(plan, sharding=plan.sharding or _FSDP)
    least = max(plan.hardware.world_size + bool(plan.sharding), 2)
    for count in sorted({least, *(2**power for power in range(7) if 2**power > least)}):
        hardware = replace(plan.hardware, gpus=plan.gpus[:1] * count, cluster=None)
        if (memory := sizing.memory(replace(sharded, hardware=hardware), rows)).fits_easily(free):
            each = f"{size(memory.total(free))} on each"
            if plan.sharding:
                return f"; or use {count} of these cards, with {each}"
            return f"; or on {count} of these cards set {plan.edits.sharding}, which needs {each}"
    return ""


def _weights_too_large(plan: RunPlan, model: ModelFiles, free: int) -> Finding | None:
    if (least := _least(plan, model)) <= free:
        return None
    what = "the weights alone" if plan.lora else "the weights and their gradients alone"
    detail = f"{what} need {size(least)}, and there is {size(free)} {_where(plan)}"
    fix = _LARGER
    fitting = (r for r in smaller_runs(plan) if _least(r.plan, model) + CONTEXT <= NEAR * free)
    if plan.lora and next(fitting, None):
        fix = f"set {plan.edits.four_bit}, or {fix}"
    elif run := next(fitting, None):
        fix = f"set {run.edits}, or {fix}"
    if plan.gpus and plan.edits.sharding and not plan.sharding:
        fix += f"; or on several cards set {plan.edits.sharding}{_NO_POOLING}"
    if plan.sharding and not plan.hardware.is_counted:
        fix = f"say how many cards there are, as in --for-gpu '8x {plan.gpus[0].name}', or {fix}"
    return failed("run.out-of-memory", detail, fix, plan.base_model.where)
