"""How long will the run take, what will it cost, and on which cards?"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from gpuready.base.console import plural, size
from gpuready.base.errors import UserError
from gpuready.catalog.cards import CARDS
from gpuready.checks.framework import check
from gpuready.checks.memory import NEAR, unmodelled
from gpuready.checks.observed import measured
from gpuready.checks.proof import QUICK
from gpuready.facts import Facts, Options
from gpuready.findings import Finding, not_applicable, passed, skipped
from gpuready.machine.proofs import Proofs, circumstances
from gpuready.plan.estimate.pace import Pace, duration
from gpuready.plan.estimate.published import published_pace
from gpuready.plan.estimate.work import Sequences, Size, Unknown, Work
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import RunPlan
from gpuready.report.terminal import table

if TYPE_CHECKING:
    from gpuready.data.scan import DataScan
    from gpuready.model.files import ModelFiles

_OFTEN_RENTED = (
    "T4", "L4", "A10G", "RTX 3090", "RTX 4090", "RTX 5090", "L40S", "RTX A6000", "A100", "H100",
    "H200",
)  # fmt: skip
_CARDS_NAMED = 6


@check(
    "run.time",
    title="The run's time and cost are estimated",
    after=["data.steps", "run.memory"],
    slow=True,
)
def estimate(
    plan: RunPlan,
    model: ModelFiles,
    data: DataScan,
    options: Options,
    facts: Facts,
    findings: Sequence[Finding],
) -> Finding:
    card, price = options.for_gpu, options.price
    if not options.estimates_time:
        return not_applicable("the run itself shows the time that is left")
    if options.quick and not card:
        return QUICK
    try:
        work = _work(plan, model, data, findings)
        pace = published_pace(work, card) if card else _timed_pace(work, model, facts.proofs)
        time = pace.estimate(work)
    except Unknown as reason:
        return skipped(str(reason))
    except UserError as error:
        return skipped(error.message)
    except Exception as error:  # no run is held up for want of an estimate
        return skipped(f"the estimate crashed: {type(error).__name__}: {error}")
    how_long = f"{plural(time.steps, 'step')} and {time.tokens:,} tokens: {time.describe(price)}"
    finding = passed(f"{how_long}, from {time.source}", gist=f"{how_long}, from {time.basis}")
    return replace(finding, figures={"estimate": time.to_json(price)})


def _work(plan: RunPlan, model: ModelFiles, data: DataScan, findings: Sequence[Finding]) -> Work:
    plan, (totals, lengths) = plan.settled_by(findings), measured(data, findings)
    if unknown := unmodelled(plan, model):
        raise Unknown(f"time is not modelled for {', '.join(unknown)}")
    if (sharding := plan.sharding) and (sharding.offloads_optimizer or sharding.offloads_weights):
        raise Unknown("time is not modelled for offloading to the CPU")
    if not (totals and totals.complete and totals.tokens):
        raise Unknown("the number of rows is unknown")
    sequences = Sequences(lengths, totals.tokens, totals.trained_tokens)
    work = Work(plan, Size.of(model.config, model.weights.shapes), sequences)
    if not work.steps:
        raise Unknown("the run has no steps")
    return work


def _timed_pace(work: Work, model: ModelFiles, proofs: Proofs) -> Pace:
    from gpuready.plan.estimate.timed import timed_pace, timing_request
    from gpuready.workers.messages.timing import TIMING

    hardware = work.plan.hardware
    if hardware.driver and not hardware.gpus:
        raise Unknown("there is no usable GPU")
    variables = dict(hardware.first(1).variables)
    if hardware.processes > 1:  # as torchrun does
        variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    request, announce = timing_request(work, model), "Timing a few layers of the model..."
    reply = proofs.call(
        TIMING,
        request,
        depends_on=circumstances(hardware.driver, hardware.gpus),
        env=variables,
        announce=announce,
    )
    if reply.problem:
        raise Unknown(f"the layers could not be timed: {reply.problem}")
    return timed_pace(work, request, reply.result())


class Cards(NamedTuple):
    table: str
    line: str


def cards_that_fit(facts: Facts, findings: Sequence[Finding]) -> Cards | None:
    """A note for the report, which matters most when the card that was named is too small."""
    memory = next((f.figures["memory"] for f in findings if "memory" in f.figures), None)
    if not memory or not facts.options.for_gpu:
        return None
    plan, needed, rows, listed = facts.plan.settled_by(findings), memory["total"], [], []
    common = [card for card in CARDS if card.name.rpartition(" ")[0] in _OFTEN_RENTED]
    fitting = [card for card in common if needed <= NEAR * (card.total or 0)]
    work = None
    with contextlib.suppress(Unknown, UserError):
        work = _work(plan, facts.model, facts.data, findings)
    for card in sorted(fitting, key=lambda card: card.total or 0):
        time = None
        with contextlib.suppress(Unknown):
            time = published_pace(work, card).estimate(work) if work else None
        hours = time.describe(None) if time else "unknown"
        count = f"{n}x " if (n := plan.hardware.world_size) > 1 else ""
        lacks_bf16 = plan.precision.value == "bfloat16" and not Hardware((card,)).has_bf16
        name = count + card.name + (" (no bf16)" if lacks_bf16 else "")
        listed.append(f"{name} in {duration(time.seconds)}" if time else name)
        rows.append([name, f"{size(needed)} of {size(card.total or 0)}", hours])
    settings = "these settings"
    settings += "" if plan.gradient_checkpointing.value else " and no gradient checkpointing"
    if not rows:
        none = f"No common card holds the run with {settings}."
        return Cards(none, none)
    rest = len(listed) - _CARDS_NAMED
    more = f", and {rest} more under --verbose" if rest > 0 else ""
    return Cards(
        f"Common cards that fit, with {settings}:\n{table(rows, ['card', 'memory', 'time'])}",
        f"Fits: {', '.join(listed[:_CARDS_NAMED])}{more}",
    )
