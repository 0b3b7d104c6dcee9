"""How long will the run take, what will it cost, and on which cards?"""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuready.base.console import plural, say, size
from gpuready.base.errors import UserError
from gpuready.catalog.cards import CARDS
from gpuready.checks.framework import check
from gpuready.checks.memory import NEAR, unmodelled
from gpuready.checks.proof import QUICK
from gpuready.facts import WORKER_TIMEOUT, Facts
from gpuready.findings import Finding, not_applicable, passed, skipped
from gpuready.plan.estimate.pace import Pace, duration
from gpuready.plan.estimate.published import published_pace
from gpuready.plan.estimate.work import Sequences, Size, Unknown, Work
from gpuready.plan.hardware import Hardware
from gpuready.report.terminal import table
from gpuready.workers import client

_OFTEN_RENTED = (
    "T4", "L4", "A10G", "RTX 3090", "RTX 4090", "RTX 5090", "L40S", "RTX A6000", "A100", "H100",
    "H200",
)  # fmt: skip
_CARDS_NAMED = 6


@check(
    "run.time",
    title="The run's time and cost are estimated",
    needs=["model.files"],
    after=["data.steps", "run.memory"],
)
def estimate(facts: Facts) -> Finding:
    card, price = facts.options.for_gpu, facts.options.price
    if not facts.options.estimates_time:
        return not_applicable("the run itself shows the time that is left")
    if facts.options.quick and not card:
        return QUICK
    try:
        work = _work(facts)
        time = (published_pace(work, card) if card else _timed_pace(facts, work)).estimate(work)
    except Unknown as reason:
        return skipped(str(reason))
    except UserError as error:
        return skipped(error.message)
    except Exception as error:  # no run is held up for want of an estimate
        return skipped(f"the estimate crashed: {type(error).__name__}: {error}")
    how_long = f"{plural(time.steps, 'step')} and {time.tokens:,} tokens: {time.describe(price)}"
    finding = passed(f"{how_long}, from {time.source}", gist=f"{how_long}, from {time.basis}")
    return replace(finding, figures={"estimate": time.to_json(price)})


def _work(facts: Facts) -> Work:
    plan, model = facts.plan, facts.model
    if unknown := unmodelled(plan, model):
        raise Unknown(f"time is not modelled for {', '.join(unknown)}")
    if (sharding := plan.sharding) and (sharding.offloads_optimizer or sharding.offloads_weights):
        raise Unknown("time is not modelled for offloading to the CPU")
    sequences = _trainers_sequences(facts) if facts.trainer else _our_sequences(facts)
    if sequences is None or not sequences.tokens:
        raise Unknown("the number of rows is unknown")
    work = Work(plan, Size.of(model.config, model.weights.shapes), sequences)
    if not work.steps:
        raise Unknown("the run has no steps")
    return work


def _our_sequences(facts: Facts) -> Sequences | None:
    from gpuready.workers.token_store import TokenReader

    try:
        scan = facts.scans.train
        rows = TokenReader(scan.folder)
    except FileNotFoundError:
        return None
    lengths = Counter(map(rows.length, range(len(rows))))
    tokens = sum(length * count for length, count in lengths.items())
    return Sequences(lengths, tokens, scan.summary.trained_tokens)


def _trainers_sequences(facts: Facts) -> Sequences | None:
    if (totals := facts.rows.totals) is None or not totals.complete or not totals.sequences:
        return None
    lengths = {round(totals.tokens / totals.sequences): totals.sequences}
    if totals.sequences == totals.rows:  # so they are not packed
        examples, _ = facts.rows.divided
        lengths = Counter(examples["longest"][examples["kept"]].tolist())
    return Sequences(lengths, totals.tokens, totals.trained_tokens)


def _timed_pace(facts: Facts, work: Work) -> Pace:
    from gpuready.plan.estimate.timed import timed_pace, timing_request
    from gpuready.workers.messages.timing import TIMING

    hardware = facts.plan.hardware
    if facts.on_gpu and not hardware.gpus:
        raise Unknown("there is no usable GPU")
    variables = dict(hardware.first(1).variables)
    if hardware.processes > 1:  # as torchrun does
        variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    python, request = facts.interpreter.executable, timing_request(work, facts.model)
    say("Timing a few layers of the model...")
    reply = client.call(python, TIMING, request, timeout=WORKER_TIMEOUT, env=variables)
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
    plan, needed, rows, listed = facts.plan, memory["total"], [], []
    common = [card for card in CARDS if card.name.rpartition(" ")[0] in _OFTEN_RENTED]
    fitting = [card for card in common if needed <= NEAR * (card.total or 0)]
    work = None
    with contextlib.suppress(Unknown, UserError):
        work = _work(facts)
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
