"""The eval rows of another trainer or a command: those that it holds out, in its own tokens."""

from __future__ import annotations

from array import array
from dataclasses import replace

from gpuready.base.console import plural, say
from gpuready.base.errors import UserError
from gpuready.facts import Facts
from gpuready.model.tokenizer import Tokenizer
from gpuready.training.evaluate_rows import NOT_COMPARED, EvalRow, EvalSet, NoEvalRows
from gpuready.training.tuned import Tuned
from gpuready.workers.messages.observer import HeldOut
from gpuready.workers.token_store import IGNORED_LABEL

GIVE_ROWS = "name a file of chats that it was not trained on with --data"


def of_trainer(facts: Facts, trained: Tuned, most: int) -> EvalSet:
    facts, held = _observe(facts, most)
    form, added = trained.form, [token.content for token in trained.form.tokens]
    tokenizer = Tokenizer(trained.base.folder, None, form.eos_token, added)
    asking = (form.render(tokenizer, "user") or "").partition("@0@")[2]
    marker = tokenizer.backend.encode(asking, add_special_tokens=False).ids
    examples = (_row(*example, tokenizer, marker) for example in held["examples"])
    if not (rows := [row for row in examples if row.trained_tokens]):
        raise NoEvalRows("no eval row of this run has a trained token", GIVE_ROWS)
    notes = [f"these are {facts.trainer.title}'s own eval examples, numbered in its order."]
    if held["leaked"] is None:
        notes.append(NOT_COMPARED)
    elif held["leaked"]:
        notes.append(f"left out {plural(held['leaked'], 'row')} that the training set has too.")
    available = held["available"] - len(held["examples"]) + len(rows)
    return EvalSet(facts, trained, tokenizer, rows, facts.plan.config, available, notes)


def _observe(facts: Facts, most: int) -> tuple[Facts, HeldOut]:
    """With the facts of that training. Only the trainer knows how it shuffles, drops and splits."""
    project, title = facts.project, facts.trainer.title
    if not project.words:
        if facts.plan.method not in ("sft", "pretrain"):
            raise NoEvalRows(f"the rows of {facts.plan.method} have no one reference", GIVE_ROWS)
        if not facts.trainer.source:
            fix = f"name the Python that has it with --python, or {GIVE_ROWS}"
            raise UserError(f"{title} is not installed, and only it knows its eval rows", fix)
    apart = [
        f"{key}=false"
        for key in ("packing", "eval_packing")
        if project.other_config and project.other_config.value.get(key)
    ]
    unpacked = replace(project, overrides=(*project.overrides, *apart))
    reading = Facts(unpacked, facts.options) if apart else facts
    say(f"Asking {title} for the rows that it holds out...")
    held = _ask(reading, most)
    if not held["examples"]:
        problem = "this run holds out no tokenized rows"
        if held["leaked"]:
            problem = "every eval row of this run is in its training set too"
        raise NoEvalRows(problem, GIVE_ROWS)
    say("Asking again, to see that they are not drawn at random...")
    if _ask(reading, most) != held:
        problem = f"{title} splits its rows with no seed, so those that it held out are unknown"
        raise NoEvalRows(problem, GIVE_ROWS)
    return facts.of_training(0) if project.words else facts, held


def _ask(facts: Facts, most: int) -> HeldOut:
    seen = facts.rehearsal.held_out(most)
    if not (seen and seen.trainings and "held_out" in seen.trainings[0]):
        failure = seen and seen.record.get("failure")
        why = f": {failure['message']:.300}" if failure else ""
        preflight = facts.commands.ours("preflight", *facts.options.run_flags)
        fix = f"see why with `{preflight}`, or {GIVE_ROWS}"
        raise UserError(
            f"{facts.trainer.title} did not get as far as a Trainer's eval rows{why}", fix
        )
    return seen.trainings[0]["held_out"]


def _row(
    number: int, ids: list[int], labels: list[int], tokenizer: Tokenizer, marker: list[int]
) -> EvalRow:
    """The last answer is the last trained span, or where all is trained, what follows `marker`."""
    trained = bytearray(label != IGNORED_LABEL for label in labels)
    row, end = EvalRow(number, array("i", ids), trained), trained.rfind(1) + 1
    if (start := trained.rfind(0, 0, end) + 1) <= 1:
        places = range(end - 1, len(marker), -1) if marker else ()
        start = next((at for at in places if ids[at - len(marker) : at] == marker), 0)
    stop = next((at + 1 for at in range(start, end) if ids[at] in tokenizer.stop_ids), None)
    if not (start and stop):  # plain text, or an answer that was cut
        return row
    turns = [{"role": "prompt", "content": tokenizer.decode(ids[:start])}, {"role": "assistant"}]
    return replace(row, prompt=ids[:start], reference=ids[start:stop], messages=turns)
