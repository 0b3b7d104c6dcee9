"""The eval rows of a recipe or a file, as the tokens that training makes of them."""

from __future__ import annotations

import json
import random
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from gpuready.base.commands import short_path
from gpuready.base.console import plural
from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write, fingerprint
from gpuready.data.conversation import is_document, is_trained
from gpuready.data.encode import EncodedRow, Encoder, windows
from gpuready.data.guard import Case, read_examples
from gpuready.data.outputs import Outputs
from gpuready.data.readers import read_records
from gpuready.data.record import Row
from gpuready.facts import Facts
from gpuready.model.errors import ModelError
from gpuready.model.tokenizer import Tokenizer
from gpuready.project import Project
from gpuready.recipe.schema import Recipe
from gpuready.training.prompt_format import PromptFormat
from gpuready.training.train import with_settings
from gpuready.training.tuned import Tuned

T = TypeVar("T")
NOT_COMPARED = "these rows were not compared with the training set."
_LENGTH_WITHOUT_CONFIG = 2048


class NoEvalRows(UserError):
    pass


@dataclass(frozen=True)
class EvalRow:
    """A chat, or one sequence of a document."""

    line: int
    ids: array[int]
    trained: bytearray
    # A chat's last answer and all before it, if the model is to write that answer.
    prompt: list[int] = field(default_factory=list)
    reference: list[int] = field(default_factory=list)
    messages: Sequence[Row] = ()

    @property
    def trained_tokens(self) -> int:
        return self.trained.count(1, 1)  # nothing predicts the first token


@dataclass(frozen=True)
class EvalSet:
    facts: Facts  # of the run whose precision and quantization are used
    trained: Tuned
    tokenizer: Tokenizer
    rows: list[EvalRow]
    source: Path
    available: int
    notes: list[str]
    cases: dict[int | None, Case] = field(default_factory=dict)  # by line


def of_recipe(facts: Facts, trained: Tuned, most: int) -> EvalSet:
    facts, notes = _as_trained(facts, trained)
    assert trained.adapter
    record, section = trained.adapter.record, trained.adapter.section("quantization")
    in_4_bits = record.load_in_4bit if record else section.get("load_in_4bit")
    if in_4_bits not in (None, facts.recipe.quantization.load_in_4bit):
        notes.append("quantization.load_in_4bit has changed since this adapter was trained.")
    path = Outputs.of(facts.project, facts.recipe.data).eval
    rows, available, left_out = _read_rows(facts, path, most)
    cases = {case.place.line: case for case in read_examples(path)} if facts.recipe.safety else {}
    return EvalSet(facts, trained, facts.tokenizer, rows, path, available, notes + left_out, cases)


def of_file(facts: Facts, trained: Tuned, data: Path, most: int) -> EvalSet:
    """Through a recipe that has the adapter's base, and these rows as its only data."""
    project, plan = facts.project, facts.reading.plan
    length = (plan and plan.max_seq_length.value) or _LENGTH_WITHOUT_CONFIG
    trained.base.download()
    recipe = {
        "model": {"base_model": str(trained.base.folder), "max_seq_length": length},
        "quantization": {"load_in_4bit": bool(plan and plan.adapter == "qlora")},
        "data": {
            "dataset_path": str(project.state("recipes") / "none.jsonl"),
            "eval_path": str(data),
        },
    }
    file = project.state("recipes") / f"{fingerprint(recipe)}.yaml"
    atomic_write(file, json.dumps(recipe))
    options = replace(facts.options, python=str(facts.interpreter.executable))
    found = of_recipe(Facts(Project(project.root, file), options), trained, most)
    notes = [note for note in found.notes if note.startswith("left out")]
    return replace(found, notes=[*notes, NOT_COMPARED])


def _as_trained(facts: Facts, trained: Tuned) -> tuple[Facts, list[str]]:
    """The recipe's data, with the adapter's base and prompt format where they differ."""
    project, base, form = facts.project, trained.base, trained.form
    settings: dict[str, object] = {}
    notes = []
    if base.name != facts.recipe.model.base_model or base.commit != facts.model.commit:
        base.download()
        settings["model.base_model"] = str(base.folder)
        commit = f" at commit {base.commit}" if base.commit else ""
        notes.append(f"the base model is {base.name}{commit}, and not the recipe's.")
    try:
        is_same = PromptFormat.of(Tokenizer.of_recipe(project, base.folder)) == form
    except ModelError:
        is_same = False
    if not is_same:
        file = project.state("templates") / f"{fingerprint(form.template)}.jinja"
        atomic_write(file, form.template or "")
        settings["model.chat_template"] = str(file) if form.template else None
        settings["model.eos_token"] = form.eos_token
        settings["model.special_tokens"] = [token.content for token in form.tokens]
        notes.append("the chat template and special tokens are the adapter's, not the recipe's.")
    if settings:
        facts = Facts(with_settings(project, settings), facts.options)
    form.require_ids_in(facts.tokenizer)
    return facts, notes


def _read_rows(facts: Facts, path: Path, most: int) -> tuple[list[EvalRow], int, list[str]]:
    """With how many there are to choose from, and notes on those that are left out."""
    project, recipe, name = facts.project, facts.recipe, short_path(path)
    fix = "name a file of held-out rows as data.eval_path"
    if recipe.data.sources:
        fix = f"run `{project.command('prepare')}` with data.eval_split above 0"
    if not path.is_file():
        raise NoEvalRows(f"there is no eval set at {name}", fix)
    if not (scan := next((scan for scan in facts.data.scans if scan.source.is_eval), None)):
        raise NoEvalRows(f"{name} has no rows that can be evaluated", fix)
    if fault := scan.template_fault:
        raise UserError(fault.reason, fault.fix, code=fault.code)
    for tally in scan.summary.tallies:
        if tally.code in ("data.syntax", "model.no-template"):
            place = scan.places(tally.rows)[0]
            raise UserError(f"{place}: {tally.reason}", tally.fix, code=tally.code)
    measured, trained = scan.measured.rows, facts.data.training[0].measured.rows["digest"]
    is_unusable = measured["digest"] == 0
    is_leaked = np.isin(measured["digest"], trained[trained != 0])  # it would favour the adapter
    lines, leaked = measured["line"][~is_unusable & ~is_leaked].tolist(), int(is_leaked.sum())
    if leaked and not lines:
        raise NoEvalRows(f"every row of {name} is in the training set too", fix)
    if not (rows := choose_rows(path, lines, recipe, facts.tokenizer, most)):
        if scan.rows:
            fix = f"`{project.command('preflight', '--only', 'data')}` says what is wrong with them"
        raise NoEvalRows(f"{name} has no rows that can be evaluated", fix)
    counts = {
        "training could not use either": int(is_unusable.sum()),
        "the training set has too": leaked,
    }
    notes = [f"left out {plural(n, 'row')} that {why}." for why, n in counts.items() if n]
    return rows, int(scan.measured.examples["kept"].sum()) - leaked, notes


def choose_rows(
    path: Path, usable: list[int], recipe: Recipe, tokenizer: Tokenizer, most: int
) -> list[EvalRow]:
    """All on the `usable` lines, or the same random sample each time."""
    lines = set(_sample(usable, most))
    records = [(line, row) for line, row, _ in read_records(path) if line in lines]
    rows = [row for _, row in records]
    answers = examples = Encoder(tokenizer).encode(rows)
    if not recipe.training.train_on_completions_only:
        examples = Encoder(tokenizer, completions_only=False).encode(rows)
    chosen: list[EvalRow] = []
    for (line, row), example, answer in zip(records, examples, answers, strict=True):
        if isinstance(example, EncodedRow) and isinstance(answer, EncodedRow):
            chosen += _sequences(line, row, example, answer, recipe, tokenizer)
    return _sample([row for row in chosen if row.trained_tokens], most)


def _sequences(
    line: int,
    row: Row,
    example: EncodedRow,
    answers: EncodedRow,
    recipe: Recipe,
    tokenizer: Tokenizer,
) -> Iterator[EvalRow]:
    limit = recipe.model.max_seq_length
    if is_document(row):
        for ids in windows(example.ids, limit, tokenizer.opening_ids):
            yield EvalRow(line, ids, example.trained[: len(ids)])
        return
    ids, messages = example.ids, row["messages"]
    end = answers.trained.rfind(1) + 1
    start = answers.trained.rfind(0, 0, end) + 1
    if not (is_trained(messages[-1]) and 0 < start < limit):
        start = end = 0
    prompt, reference = list(ids[:start]), list(ids[start:end])
    yield EvalRow(line, ids[:limit], example.trained[:limit], prompt, reference, messages)


def _sample(items: list[T], most: int) -> list[T]:
    if len(items) <= most:
        return items
    return [items[index] for index in sorted(random.Random(0).sample(range(len(items)), most))]
