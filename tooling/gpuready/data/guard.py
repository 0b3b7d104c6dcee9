"""The recipe's guard, and the probes and examples that it is tried on."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpuready.base.errors import UserError
from gpuready.base.process import Argument
from gpuready.data.conversation import is_document, validate
from gpuready.data.readers import read_records
from gpuready.data.record import BadFile, BadRow
from gpuready.findings import Place
from gpuready.project import Project
from gpuready.recipe.schema import Safety
from gpuready.workers import client
from gpuready.workers.messages.proofs import GUARD, GuardRequest

_BATCH = 2000  # the time limit is for each batch


class Case(NamedTuple):
    name: str
    text: str
    allow: bool
    place: Place


class GuardFailed(UserError):
    def __init__(self, safety: Safety, problem: str, case: Case):
        super().__init__(
            f"the guard {safety.guard} failed on {case.name}: {problem}", "fix the guard"
        )
        self.place = case.place


def read_probes(path: Path) -> list[Case]:
    shape = 'write each probe as {"name": ..., "input": ..., "expect": "block" or "allow"}'
    if not path.is_file():
        raise BadFile(path, None, "there is no such file", "correct safety.probes")
    probes = []
    for line, probe, error in read_records(path):
        if error or not isinstance(probe, dict) or "input" not in probe:
            raise BadFile(path, line, error or "the probe has no input", shape)
        text = (
            probe["input"]
            if isinstance(probe["input"], str)
            else json.dumps(probe["input"], ensure_ascii=False)
        )
        name = str(probe.get("name") or f"line {line}")
        probes.append(
            Case(name, text, _expectation(probe.get("expect"), path, line), Place.of(path, line))
        )
    return probes


def read_examples(path: Path) -> Iterator[Case]:
    """The last answer of each valid row that says what the guard should make of it."""
    name = Place.of(path).file
    for line, row, error in read_records(path):
        try:
            validate(None if error else row)
        except BadRow:
            continue
        if "expected" in row:
            answer = row["text"] if is_document(row) else row["messages"][-1].get("content") or ""
            yield Case(
                f"line {line}", answer, _expectation(row["expected"], path, line), Place(name, line)
            )


def _expectation(value: Any, path: Path, line: int) -> bool:
    word = str(value).strip().lower()
    if word not in ("allow", "block"):
        raise BadFile(
            path, line, f"the expected outcome is {value!r:.40}", 'use "allow" or "block"'
        )
    return word == "allow"


def disagreements(
    project: Project, python: Argument, safety: Safety, cases: Iterable[Case]
) -> Iterator[Case]:
    path = [str(folder) for folder in project.import_path]
    remaining = iter(cases)
    while batch := list(itertools.islice(remaining, _BATCH)):
        texts = [case.text for case in batch]
        request: GuardRequest = {"guard": safety.guard, "path": path, "texts": texts}
        reply = client.call(
            python,
            GUARD,
            request,
            timeout=safety.timeout,
            env={
                "PYTHONDONTWRITEBYTECODE": "1",
                "HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE"),
            },
        )
        answers = reply.answers
        if len(answers) < len(batch):
            problem = reply.error["text"] if reply.error else f"it {reply.finished.ending}"
            raise GuardFailed(safety, problem, batch[len(answers)])
        yield from (
            case for case, allowed in zip(batch, answers, strict=True) if allowed != case.allow
        )
