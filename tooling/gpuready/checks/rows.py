"""The lengths and the number of the rows, which memory and time rest on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from gpuready.checks.observed import measured
from gpuready.findings import Finding
from gpuready.plan.estimate.work import Sequences
from gpuready.plan.run_plan import RunPlan
from gpuready.plan.sizing import Rows

if TYPE_CHECKING:
    from gpuready.data.scan import DataScan


def with_rows(plan: RunPlan, data: DataScan, findings: Sequence[Finding]) -> tuple[RunPlan, Rows]:
    """The plan, with the size of its evaluation. Unread rows are as long as they could be."""
    limit, (totals, lengths) = plan.max_seq_length.value or 0, measured(data, findings)
    is_read = bool(totals and totals.complete and totals.longest)
    is_full = not is_read or bool(plan.fills_rows and limit)
    longest = totals.longest if totals and not is_full else limit
    if evaluation := plan.evaluation:
        held = data.divided[1]["longest"]
        length = evaluation.length or (0 if is_full else int(held.max(initial=0))) or longest
        count = (len(held) or None) if evaluation.rows is None else evaluation.rows
        plan = replace(plan, evaluation=replace(evaluation, rows=count, length=length))
        if plan.generation or count == 0 or (plan.is_lean and is_read and not count):
            plan = replace(plan, evaluation=None)
    new = plan.generation.max_new_tokens.value if plan.generation else 0
    traced = max(longest + new, (plan.evaluation and plan.evaluation.length) or 0)
    if totals and is_read and totals.tokens:
        return plan, Rows(longest, traced, Sequences(lengths, totals.tokens, totals.trained_tokens))
    count = _count(plan, data)
    assumed = Sequences({limit: count}, limit * count, limit * count) if limit and count else None
    return plan, Rows(longest, traced, assumed, is_assumed=True)


def _count(plan: RunPlan, data: DataScan) -> int:
    """Of rows whose tokens are unknown. 0 if their number is too."""
    if steps := plan.schedule.max_steps.value:
        each_step = plan.batch_size.value * plan.gradient_accumulation_steps.value
        return steps * each_step * plan.hardware.world_size
    is_whole = not any(scan.unchecked or scan.stopped for scan in data.training)
    return sum(scan.rows for scan in data.training) if is_whole and not data.rules.resampled else 0
