"""The other cards that would hold the run. This matters most when the named one is too small."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import yaml

from gpuready.base.console import WIDTH
from gpuready.catalog.prices import Offer
from gpuready.checks.rows import with_rows
from gpuready.facts import Facts
from gpuready.findings import Finding
from gpuready.machine.gpu import Gpu
from gpuready.plan import choices
from gpuready.plan.choices import Choice
from gpuready.plan.estimate.pace import dollars, duration
from gpuready.plan.precision import overflows_fp16
from gpuready.plan.run_plan import RunPlan, Setting
from gpuready.plan.sizing import Rows
from gpuready.workers.messages.training import Dtype

_CARDS_NAMED = 4


class Cards(NamedTuple):
    table: str
    line: str
    fields: dict[str, object]


def that_fit(facts: Facts, findings: Sequence[Finding]) -> Cards | None:
    if not (named := facts.options.for_gpu) or not any("memory" in f.figures for f in findings):
        return None
    plan, rows = with_rows(facts.plan, facts.data, findings)
    cards = dict.fromkeys([*choices.cards_to_try(facts.prices), named])
    found = dict(filter(None, (_on(card, facts, plan, rows) for card in cards)))
    ranked = choices.cheapest_first(choice for choice, _ in found.values())
    fields = choices.to_json(ranked, facts.prices)
    if not ranked:
        none = "No common card holds the run, even with a remedy."
        return Cards(none, none, fields)
    edits = [found[choice.card][1] for choice in ranked]
    numbers = {text: n for n, text in enumerate(dict.fromkeys(filter(None, edits)), 1)}
    labels = [f"change {numbers[text]}" if text else "as they are" for text in edits]
    notes = [
        *(f"Change {n}: " + facts.trainer.reword(f"set {text}") for text, n in numbers.items()),
        choices.price_note(facts.prices),
    ]
    wrapped = (textwrap.fill(note, WIDTH, subsequent_indent="  ") for note in notes if note)
    table = "\n".join(["Cards that fit:", choices.as_table(ranked, labels), *wrapped])
    listed = [_in_brief(choice) for choice, text in zip(ranked, edits, strict=True) if not text]
    rest = len(ranked) - len(listed[:_CARDS_NAMED])
    more = f", and {rest} more under --verbose" if rest else ""
    return Cards(table, f"Fits: {', '.join(listed[:_CARDS_NAMED])}{more}", fields)


def _on(
    card: Gpu, facts: Facts, plan: RunPlan, rows: Rows
) -> tuple[Gpu, tuple[Choice, str]] | None:
    """With the lines to set for it."""
    sizing, lines = facts.sizing, []
    plan = replace(plan, hardware=replace(plan.hardware, gpus=(card,) * len(plan.gpus)))
    if card != facts.options.for_gpu and not plan.hardware.has_bf16:
        if overflows_fp16(sizing.model.config) or plan.sharding or not plan.lora:
            return None  # fp16 would change more than one line
        if plan.precision.value == "bfloat16":
            half: Setting[Dtype] = plan.precision.to("float16")
            quantization = replace(plan.quantization, compute_dtype=half)
            plan = replace(plan, precision=half, quantization=quantization)
            lines.append(plan.edits.float16)
        if "flash" in (plan.attention.value or ""):
            plan = replace(plan, attention=plan.attention.to("sdpa"))
            lines.append(plan.edits.sdpa)
    free = card.total or 0
    fit = next(sizing.fitting(sizing.settled(plan, rows, free), rows, free, cuts=False), None)
    if fit is None:
        return None
    count, edits = plan.hardware.world_size, " and ".join(filter(None, (*lines, fit.run.edits)))
    offer = facts.prices.of(card, count)
    if card == facts.options.for_gpu and facts.options.price is not None:
        offer = Offer(facts.options.price, "--price")
    time = sizing.time(fit.run, rows)
    choice = Choice(card, count, fit.run.plan.adapter, _as_mapping(edits), fit.memory, time, offer)
    return card, (choice, edits)


def _as_mapping(edits: str) -> dict[str, object]:
    """A value that is no YAML, such as a script's expression, stays text."""
    settings: dict[str, object] = {}
    for line in filter(None, edits.split(" and ")):
        key, text = (*re.split(": |=| ", line, maxsplit=1), "true")[:2]
        try:
            value = yaml.safe_load(text)
        except yaml.YAMLError:
            value = text
        settings[key] = text if isinstance(value, dict) else value
    return settings


def _in_brief(choice: Choice) -> str:
    time, cost = choice.time, choice.cost()
    text = f"{choice.cards} in {duration(time.seconds)}" if time else choice.cards
    return text if cost is None else f"{text} for {dollars(cost)}"
