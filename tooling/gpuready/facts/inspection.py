"""A row as the real dataloader gives it, or else as the scan of the files does."""

from __future__ import annotations

from dataclasses import replace

from gpuready.base.console import say
from gpuready.base.errors import UserError
from gpuready.data.inspect import Inspection, ShownSequence, inspect_row
from gpuready.facts.facts import Facts
from gpuready.observe.observation import Observation
from gpuready.observe.sandbox import can_confine


def inspect(facts: Facts, row: int, *, evaluation: bool, file: str) -> Inspection:
    if facts.reading.awaits_rehearsal:
        if evaluation or file or facts.options.quick:
            raise UserError("--eval, --file and --quick are for a config", "leave them out")
        return _of_command(facts, row)
    facts.plan, facts.tokenizer  # noqa: B018  # each raises the reason, if there is none to be had
    read = inspect_row(facts.data, row, evaluation=evaluation, file=file)
    is_exact = facts.trainer.rows.stores_tokens
    if is_exact or facts.options.quick or evaluation or not (read.texts and facts.trainer.source):
        return read
    if facts.trainer.missing(facts.environment.packages):
        return read
    say(f"Finding the row in {facts.trainer.title}'s real batches...")
    seen = facts.rehearsal.find(read.texts)
    if not (real := _found(seen, read.where)):
        note = "The real batches were not read, or lack this row. This is from the files alone."
        return replace(read, notes=[*read.notes, note])
    return Inspection(read.where, real, False, [f"From {facts.trainer.title}'s real batches."])


def _of_command(facts: Facts, row: int) -> Inspection:
    if problem := next(iter(facts.reading.problems), None):
        raise UserError(problem.detail, problem.fix)
    if not (facts.options.uncontained or can_confine()):
        detail = "this system cannot keep a command from writing outside its folder"
        raise UserError(detail, facts.project.command("inspect", "--uncontained"))
    say(f"Running {facts.trainer.title} as far as its batches, on a small copy of the model...")
    seen, where = facts.rehearsal.find(row), f"{facts.trainer.title}, example {row:,}"
    if real := _found(seen, where):
        return Inspection(where, real, False, [])
    if seen and seen.trainings and (batches := seen.trainings[0].get("batches")):
        raise UserError(f"it has only {batches['examples']:,} examples", "give a lower --row")
    said = (
        f": {failure['message']:.200}" if seen and (failure := seen.record.get("failure")) else ""
    )
    fix = facts.project.command("preflight", *facts.options.run_flags)
    raise UserError(f"{facts.trainer.title} did not get as far as its batches{said}", fix)


def _found(seen: Observation | None, where: str) -> list[ShownSequence]:
    batches = seen.trainings[0].get("batches") if seen and seen.trainings else None
    return [ShownSequence(where, **found, cut=0) for found in batches["found"]] if batches else []
