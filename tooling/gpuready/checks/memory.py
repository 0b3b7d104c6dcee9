"""Does a training step of the full model fit in memory?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from gpuready.base.console import say, size
from gpuready.catalog.cards import CARDS
from gpuready.checks.cache import call_cached
from gpuready.checks.facts import Facts
from gpuready.checks.framework import check
from gpuready.checks.proof import QUICK
from gpuready.checks.rehearsal import worker_failure
from gpuready.findings import Finding, failed, passed, skipped, skipped_for, warned
from gpuready.model.errors import ModelError
from gpuready.run.memory import Estimate, least_for_weights, smaller_runs, tensor_budget
from gpuready.run.plan import RunPlan
from gpuready.workers import client
from gpuready.workers.messages.training import MEMORY_TRACE, Trace, TraceRequest

if TYPE_CHECKING:
    from gpuready.model.files import ModelFiles

_TITLE = "A training step fits in memory"
_NEAR = 0.9
_SHORTEST_USEFUL_ROW = 128
_OFTEN_RENTED = (
    "T4", "L4", "A10G", "RTX 3090", "RTX 4090", "RTX 5090", "L40S", "RTX A6000", "A100", "H100",
    "H200",
)  # fmt: skip
_UNKNOWN = skipped("the free memory is unknown")
_LARGER = "use a smaller model or more memory"


@check("run.memory", title=_TITLE, needs=["model.files"], after=["gpu.free", "config.gpu"])
def weights_fit(facts: Facts) -> Finding:
    """What `--quick` can say without a trace."""
    if not (free := _free_memory(facts)):
        return _UNKNOWN
    return _weights_too_large(facts.plan, facts.model, free) or QUICK


@check(
    "run.memory",
    title=_TITLE,
    needs=["stack.works", "config.recipe"],
    after=["config.gpu", "model.targets", "run.rehearsal"],
)
def fits(facts: Facts) -> Finding:
    plan, length = facts.plan, _longest_row(facts)
    if (model := _described_model(facts)) is None:
        return skipped_for("model.files")
    if not (free := _free_memory(facts)):
        return _UNKNOWN
    reply = _trace(facts, model, [(plan, length)], 0)
    if reply.error:
        return worker_failure(facts, reply)
    if obstacle := reply.problem or reply.answers[0]["obstacle"]:
        return _weights_too_large(plan, model, free) or skipped(
            f"a step cannot be traced: {obstacle}"
        )
    estimate = Estimate(reply.answers[0]["parts"])
    detail = (
        f"{length:,} tokens a row need {size(estimate.total)} of {size(free)} {_where(plan)}:"
        f" {estimate.describe()}{_cards_that_fit(estimate) if plan.hardware.is_elsewhere else ''}"
    )
    finding = passed(detail)
    if estimate.total > _NEAR * free:
        report = failed if estimate.total > free else warned
        finding = report("run.out-of-memory", detail, _remedy(facts, model, length, free))
    figures = {"total": estimate.total, "available": free, "length": length}
    return replace(finding, figures={"memory": estimate.parts | figures})


def _free_memory(facts: Facts) -> int | None:
    gpus = facts.plan.gpus
    if gpus or facts.on_gpu:
        return min((gpu.free or 0 for gpu in gpus), default=None)
    return facts.host.memory and facts.host.memory // facts.plan.hardware.processes


def _where(plan: RunPlan) -> str:
    smallest = min(plan.gpus, key=lambda gpu: gpu.free or 0, default=None)
    return f"on the {smallest.name}" if smallest else "of RAM"


def _trace(
    facts: Facts, model: ModelFiles, runs: Sequence[tuple[RunPlan, int]], enough: float
) -> client.Reply[Trace]:
    """Each plan with rows of that length in turn, until one needs no more than `enough`."""
    from gpuready.run.jobs import traced_step

    request: TraceRequest = {
        "steps": [traced_step(plan, model, length) for plan, length in runs],
        "budget": tensor_budget(enough),
    }
    return call_cached(
        facts,
        MEMORY_TRACE,
        request,
        depends_on=model.config,
        env=client.WITHOUT_GPU,
        announce=lambda: say("Tracing the memory of a training step..."),
    )


def _described_model(facts: Facts) -> ModelFiles | None:
    """A folder with only a config.json cannot be trained, but is enough to ask what would fit."""
    from gpuready.model.files import ModelFiles
    from gpuready.model.weights import Weights

    try:
        return facts.model if facts.model.config else None
    except ModelError:
        name = facts.plan.base_model.value
        bare = ModelFiles(name, facts.project.resolve(name), Weights({}, {}))
    try:
        return bare if bare.config else None
    except ModelError:
        return None


def _longest_row(facts: Facts) -> int:
    """Before there is data, the longest that there could be."""
    limit = facts.plan.max_seq_length.value
    try:
        lengths = [length for scan in facts.scans.both for length in scan.summary.lengths]
    except FileNotFoundError:
        return limit
    return min(max(lengths, default=limit), limit)


def _remedy(facts: Facts, model: ModelFiles, length: int, free: int) -> str:
    """The first change that the trace shows to fit."""
    smaller = list(smaller_runs(facts.plan, length, _SHORTEST_USEFUL_ROW))
    # If the last and smallest does not fit, none does, and the others need not be traced.
    for tried in (smaller[-1:], smaller):
        runs = [(run.plan, run.length or length) for run in tried]
        traces = _trace(facts, model, runs, _NEAR * free).answers if runs else []
        if not traces or not traces[-1]["parts"] or Estimate(traces[-1]["parts"]).total > free:
            return _LARGER
    needed = Estimate(traces[-1]["parts"]).total
    return f"set {smaller[len(traces) - 1].edits}, which needs {size(needed)}"


def _weights_too_large(plan: RunPlan, model: ModelFiles, free: int) -> Finding | None:
    least = least_for_weights(plan, model.weights.shapes)
    if least <= free:
        return None
    detail = f"the weights alone need {size(least)}, and there is {size(free)} {_where(plan)}"
    *_, smallest = [plan, *(run.plan for run in smaller_runs(plan))]
    fix = _LARGER
    if Estimate({"weights": least_for_weights(smallest, model.weights.shapes)}).total <= free:
        fix = f"set {plan.edits.four_bit}, or {fix}"
    return failed("run.out-of-memory", detail, fix, plan.base_model.where)


def _cards_that_fit(estimate: Estimate) -> str:
    common = [card for card in CARDS if card.name.rpartition(" ")[0] in _OFTEN_RENTED]
    common.sort(key=lambda card: card.total or 0)
    names = [card.name for card in common if estimate.total <= _NEAR * (card.total or 0)]
    return f". It fits: {', '.join(names)}" if names else ". No common card holds it"
