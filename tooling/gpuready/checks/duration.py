"""How long will the run take, and what will it cost?"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from gpuready.base.console import plural
from gpuready.base.errors import UserError
from gpuready.checks.framework import check
from gpuready.checks.proof import QUICK
from gpuready.checks.rows import with_rows
from gpuready.facts import Facts, Options
from gpuready.findings import Finding, not_applicable, passed, skipped, skipped_for
from gpuready.machine.proofs import Proofs, circumstances
from gpuready.model.errors import ModelError
from gpuready.plan.estimate.pace import Pace
from gpuready.plan.estimate.published import published_pace
from gpuready.plan.estimate.work import Unknown, Work
from gpuready.plan.run_plan import RunPlan

if TYPE_CHECKING:
    from gpuready.data.scan import DataScan
    from gpuready.model.files import ModelFiles


@check(
    "run.time",
    title="The run's time and cost are estimated",
    unless_failed=["data.steps"],
    after=["run.memory"],
    slow=True,
)
def estimate(
    plan: RunPlan, data: DataScan, options: Options, facts: Facts, findings: Sequence[Finding]
) -> Finding:
    card = options.for_gpu
    if not options.estimates_time:
        return not_applicable("the run itself shows the time that is left")
    if options.quick and not card:
        return QUICK
    try:
        plan, rows = with_rows(plan.settled_by(findings), data, findings)
        work = facts.sizing.work(plan, rows)
        pace = published_pace(work, card) if card else _timed_pace(work, facts.model, facts.proofs)
        time = pace.estimate(work)
    except Unknown as reason:
        return skipped(str(reason))
    except ModelError as error:
        return skipped_for(error.code)
    except UserError as error:
        return skipped(error.message)
    except Exception as error:  # no run is held up for want of an estimate
        return skipped(f"the estimate crashed: {type(error).__name__}: {error}")
    price, dated = options.price, ""
    if price is None and card and (offer := facts.prices.of(card, plan.hardware.world_size)):
        price, dated = offer.price, f" at {offer.describe()}, as of {facts.prices.date}"
    how_long = f"{plural(time.steps, 'step')} and {time.tokens:,} tokens"
    how_long += f", if every row has {rows.longest:,}" if rows.is_assumed else ""
    how_long += f": {time.describe(price)}{dated}"
    finding = passed(f"{how_long}, from {time.source}", gist=f"{how_long}, from {time.basis}")
    return replace(finding, figures={"estimate": time.to_json(price)})


def _timed_pace(work: Work, model: ModelFiles, proofs: Proofs) -> Pace:
    from gpuready.plan.estimate.timed import timed_pace, timing_request
    from gpuready.workers.messages.timing import TIMING

    hardware = work.plan.hardware
    if work.plan.generation:
        raise Unknown("generating is not timed; name the card with --for-gpu for an estimate")
    if hardware.driver and not hardware.gpus:
        raise Unknown("there is no usable GPU")
    variables = dict(hardware.first(1).variables)
    if hardware.processes > 1:  # as torchrun does
        variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    request, announce = timing_request(work, model), "Timing a few layers of the model..."
    reply = proofs.call(
        TIMING,
        request,
        depends_on=(model.config, circumstances(hardware.driver, hardware.gpus)),
        env=variables,
        announce=announce,
    )
    if reply.problem:
        raise Unknown(f"the layers could not be timed: {reply.problem}")
    return timed_pace(work, request, reply.result())
