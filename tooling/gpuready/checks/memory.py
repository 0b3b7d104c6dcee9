"""Does a training step of the full model fit in memory?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from gpuready.base.console import size
from gpuready.checks.framework import check
from gpuready.checks.observed import measured
from gpuready.checks.proof import QUICK
from gpuready.findings import Finding, failed, passed, skipped, skipped_for, warned
from gpuready.machine.host import Host
from gpuready.machine.proofs import Proofs
from gpuready.model.errors import ModelError
from gpuready.model.layers import is_quantized_on_loading
from gpuready.plan.memory import Estimate, least_on_each_gpu, smaller_runs, tensor_budget
from gpuready.plan.run_plan import RunPlan, Setting, Sharding
from gpuready.plan.sharding import on_each_gpu
from gpuready.trainers.trainer import Trainer
from gpuready.workers import client
from gpuready.workers.messages.training import MEMORY_TRACE, Trace, TraceRequest

if TYPE_CHECKING:
    from gpuready.data.scan import DataScan
    from gpuready.model.files import ModelFiles

_TITLE = "A training step fits in memory"
NEAR = 0.9
_AMPLE = 0.6  # of the free memory: a step that needs no more does without checkpointing
_SHORTEST_USEFUL_ROW = 128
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
    needs=["stack.works"],
    after=["config.gpu"],
    unless_failed=["model.targets"],
)
def fits(
    plan: RunPlan, trainer: Trainer, host: Host, proofs: Proofs, findings: Sequence[Finding]
) -> Finding:
    try:
        model = _described_model(trainer, plan)
    except ModelError as error:
        return skipped_for(error.code)
    if not (free := _free_memory(plan, host)):
        return skipped("the free memory is unknown")
    length = _longest_row(plan, trainer.scan(plan), findings)
    if obstacle := _beyond_a_trace(plan, model, length):
        return _lower_bound(plan, model, free, obstacle)
    may_do_without = plan.chooses_checkpointing and _least(plan, model) <= _AMPLE * free
    plans = [plan.without_checkpointing(), plan] if may_do_without else [plan]
    enough = 0 if plan.sharding else _AMPLE * free
    reply = _trace(proofs, model, [(each, length) for each in plans], enough)
    if obstacle := reply.problem or reply.answers[-1]["obstacle"]:
        return _lower_bound(plan, model, free, f"a step cannot be traced: {obstacle}")
    trace, estimate = reply.answers[-1], _estimate(plans[0], model, length, reply.answers[0])
    if may_do_without and estimate.total <= _AMPLE * free:
        plan, trace = plans[0], reply.answers[0]
    estimate = _estimate(plan, model, length, trace)
    share = f"{size(estimate.total)} of {size(free)}"
    detail = f"{length:,} tokens a row need {share} {_where(plan)}: {estimate.describe()}"
    kind = "on each GPU" if len(plan.gpus) > 1 else "of VRAM" if plan.gpus else "of RAM"
    finding = passed(detail, gist=f"{share} {kind}, for rows of {length:,} tokens")
    if estimate.total > NEAR * free:
        report = failed if estimate.total > free else warned
        fix = _remedy(proofs, plan, model, length, free)
        fix += _more_cards(plan, model, length, trace, free)
        finding = report("run.out-of-memory", detail, fix)
    figures = {"total": estimate.total, "available": free, "length": length}
    chosen = {"gradient_checkpointing": plan.gradient_checkpointing.value}
    return replace(finding, figures={"memory": estimate.parts | figures, **chosen})


def _free_memory(plan: RunPlan, host: Host) -> int | None:
    if plan.gpus or plan.hardware.driver:
        return min((gpu.free or 0 for gpu in plan.gpus), default=None)
    return host.memory and host.memory // plan.hardware.processes


def _where(plan: RunPlan) -> str:
    smallest = min(plan.gpus, key=lambda gpu: gpu.free or 0, default=None)
    if smallest and plan.sharding and (count := plan.hardware.world_size) > 1:
        return f"on each of {count} {smallest.name}"
    return f"on the {smallest.name}" if smallest else "of RAM"


def unmodelled(plan: RunPlan, model: ModelFiles) -> list[str]:
    from gpuready.plan.precision import saved_bits

    unknown = [
        str(setting.value) if setting.key.startswith("plugins") else setting.key
        for setting in plan.unmodelled
    ]
    unknown += [f"{other.key}: {other.value}"] if (other := plan.other_adapter) else []
    unknown += {"grpo": ["GRPO"], "other": ["this training method"]}.get(plan.method, [])
    if "quantization_config" in model.config and not saved_bits(model.config):
        unknown.append("the model's own quantization")
    if (packed := model.weights.packed) and any(
        name not in packed and len(shape) == 2 and is_quantized_on_loading(name, shape)
        for name, shape in model.weights.shapes.items()
    ):
        unknown.append("a model that keeps only some of its layers in 4 bits")
    return unknown


def _beyond_a_trace(plan: RunPlan, model: ModelFiles, length: int) -> str | None:
    if unknown := unmodelled(plan, model):
        return f"memory is not modelled for {', '.join(unknown)}"
    return None if length else f"{plan.max_seq_length.key} sets no limit, and the rows are unread"


def _lower_bound(plan: RunPlan, model: ModelFiles, free: int, obstacle: str) -> Finding:
    least = _least(plan, model)
    bound = f"; it is at least {size(least)} of {size(free)} {_where(plan)}" if least else ""
    return _weights_too_large(plan, model, free) or skipped(obstacle + bound)


def _least(plan: RunPlan, model: ModelFiles) -> int:
    least = least_on_each_gpu(plan, model.weights.shapes)
    if "quantization_config" in model.config:  # packed tensors' shapes say nothing of their size
        return min(least, sum(model.weights.file_sizes.values()))
    return least


def _trace(
    proofs: Proofs, model: ModelFiles, runs: Sequence[tuple[RunPlan, int]], enough: float
) -> client.Reply[Trace]:
    """Each plan with rows of that length in turn, until one needs no more than `enough`."""
    from gpuready.plan.jobs import traced_step

    request: TraceRequest = {
        "steps": [traced_step(plan, model, length) for plan, length in runs],
        "budget": tensor_budget(enough),
    }
    return proofs.call(
        MEMORY_TRACE,
        request,
        depends_on=model.config,
        env=client.WITHOUT_GPU,
        announce="Tracing the memory of a training step...",
    )


def _estimate(plan: RunPlan, model: ModelFiles, length: int, trace: Trace) -> Estimate:
    from gpuready.plan.jobs import traced_step

    return on_each_gpu(plan, traced_step(plan, model, length), trace)


def _described_model(trainer: Trainer, plan: RunPlan) -> ModelFiles:
    """A folder with only a config.json cannot be trained, but is enough to ask what would fit."""
    from gpuready.model.files import ModelFiles
    from gpuready.model.weights import Weights

    name = plan.base_model.value
    try:
        model = trainer.model
    except ModelError:
        model = ModelFiles(name, trainer.project.resolve(name), Weights({}, {}))
        if not (model.folder / "config.json").exists():
            raise
    model.config  # noqa: B018  # raises, if it cannot be read
    return model


def _longest_row(plan: RunPlan, data: DataScan, findings: Sequence[Finding]) -> int:
    """Before there is data, the longest that there could be: 0 if there is no limit."""
    limit = plan.max_seq_length.value or 0
    totals = None if plan.fills_rows and limit else measured(data, findings)[0]
    if not (totals and totals.complete and totals.longest):
        return limit
    _, evaluation = data.divided
    return max(totals.longest, int(evaluation["longest"][evaluation["kept"]].max(initial=0)))


def _remedy(proofs: Proofs, plan: RunPlan, model: ModelFiles, length: int, free: int) -> str:
    """The first change that the trace shows to fit."""
    smaller = list(smaller_runs(plan, length, _SHORTEST_USEFUL_ROW))
    # The worker can stop at the first that fits only where its trace is the whole estimate.
    is_whole = plan.lora is not None and plan.sharding is None
    # If the last and smallest does not fit, none does, and the others need not be traced.
    for tried in (smaller[-1:], smaller):
        runs = [(run.plan, run.length or length) for run in tried]
        traces = _trace(proofs, model, runs, NEAR * free * is_whole).answers if runs else []
        needs = {
            run.edits: _estimate(run.plan, model, run.length or length, trace).total
            for run, trace in zip(tried, traces, strict=False)
            if trace["parts"]
        }
        if min(needs.values(), default=free + 1) > free:
            return _LARGER
    edits = next((e for e, needed in needs.items() if needed <= NEAR * free), smaller[-1].edits)
    return f"set {edits}, which needs {size(needs[edits])}" if edits in needs else _LARGER


def _more_cards(plan: RunPlan, model: ModelFiles, length: int, trace: Trace, free: int) -> str:
    """The fewest over which the run fits when it is sharded."""
    if not plan.gpus or not (plan.sharding or plan.edits.sharding):
        return ""
    sharded = replace(plan, sharding=plan.sharding or _FSDP)
    least = max(plan.hardware.world_size + bool(plan.sharding), 2)
    for count in sorted({least, *(2**power for power in range(7) if 2**power > least)}):
        hardware = replace(plan.hardware, gpus=plan.gpus[:1] * count, cluster=None)
        if (
            _estimate(replace(sharded, hardware=hardware), model, length, trace).total
            <= NEAR * free
        ):
            if plan.sharding:
                return f"; or use {count} of these cards"
            return f"; or on {count} of these cards set {plan.edits.sharding}{_NO_POOLING}"
    return ""


def _weights_too_large(plan: RunPlan, model: ModelFiles, free: int) -> Finding | None:
    if (least := _least(plan, model)) <= free:
        return None
    what = "the weights alone" if plan.lora else "the weights and their gradients alone"
    detail = f"{what} need {size(least)}, and there is {size(free)} {_where(plan)}"
    fix = _LARGER
    fitting = (
        run for run in smaller_runs(plan) if Estimate({"": _least(run.plan, model)}).total <= free
    )
    if plan.lora and next(fitting, None):
        fix = f"set {plan.edits.four_bit}, or {fix}"
    elif run := next(fitting, None):
        fix = f"set {run.edits}, or {fix}"
    if plan.gpus and plan.edits.sharding and not plan.sharding:
        fix += f"; or on several cards set {plan.edits.sharding}{_NO_POOLING}"
    if plan.sharding and not plan.hardware.is_counted:
        fix = f"say how many cards there are, as in --for-gpu '8x {plan.gpus[0].name}', or {fix}"
    return failed("run.out-of-memory", detail, fix, plan.base_model.where)
