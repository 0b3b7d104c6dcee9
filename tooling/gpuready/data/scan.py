"""One pass over a prepared file that gathers all that the checks ask, and stores its tokens."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from array import array
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2
import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray

from gpuready.base.console import progress
from gpuready.base.files import fingerprint, hash_file
from gpuready.data.conversation import (
    category_of,
    function_name,
    is_document,
    is_synthetic,
    prompt_digest,
    row_digest,
    validate,
    weight_of,
)
from gpuready.data.encode import Encoder, Example, windows
from gpuready.data.outputs import Outputs
from gpuready.data.readers import read_records
from gpuready.data.record import BadFile, BadRow, Record, Row
from gpuready.data.template_probes import any_of
from gpuready.model.template import reasoning_of
from gpuready.model.tokenizer import Tokenizer
from gpuready.project import Project
from gpuready.recipe.schema import Recipe
from gpuready.workers.token_store import TokenWriter

MOST_LINES = 50  # named for each problem; all are counted
_BATCH_ROWS, _BATCH_CHARACTERS = 256, 1_000_000
_SCANS_KEPT = 6
_LONGEST_SCAN_SECONDS = 24 * 3600


class Tally(msgspec.Struct):
    reason: str  # for the first of them
    count: int = 0
    lines: list[int] = []
    fix: str | None = None  # if the first has a remedy of its own


class Summary(msgspec.Struct, kw_only=True):
    records: int = 0
    chats: int = 0
    documents: int = 0
    rendered: int = 0  # chats that the template could hold
    split: int = 0  # documents that became several sequences
    end_tokens: set[int] = set()
    problems: dict[str, Tally] = {}
    curated: dict[str, int] = {}  # by category
    with_expectation: int = 0
    lengths: dict[int, int] = {}  # tokens, before truncation, to sequences
    untrained: int = 0  # rows left with nothing to learn
    kept: int = 0  # sequences in the token store
    trained_tokens: int = 0
    largest_id: int = 0


@dataclass(frozen=True)
class Scan:
    path: Path
    sha256: str  # of that file, as it was read
    folder: Path  # named for all that went into it
    summary: Summary

    def identities(self) -> NDArray[np.uint64]:
        """For each valid row: its line, its digest and its prompt's digest."""
        return np.fromfile(self.folder / "identities", dtype=np.uint64).reshape(-1, 3)


@dataclass(frozen=True)
class Scans:
    train: Scan
    eval: Scan | None

    @property
    def both(self) -> list[Scan]:
        return [self.train, self.eval] if self.eval else [self.train]

    @property
    def hashes(self) -> dict[str, str | None]:
        """As the manifest records them."""
        return {"train": self.train.sha256, "eval": self.eval.sha256 if self.eval else None}


def scan_recipe(project: Project, tokenizer: Tokenizer | None) -> Scans:
    """Without a tokenizer, only the rows' form is examined."""
    outputs = Outputs.of(project, project.require_recipe().data)
    evaluation = scan_file(project, outputs.eval, tokenizer) if outputs.eval.is_file() else None
    return Scans(scan_file(project, outputs.train, tokenizer), evaluation)


def scan_file(project: Project, path: Path, tokenizer: Tokenizer | None) -> Scan:
    recipe = project.require_recipe()
    settings = (recipe.model.max_seq_length, recipe.training.train_on_completions_only)
    sha256 = hash_file(path)
    key = fingerprint(_code_version(), sha256, tokenizer and (_identity(tokenizer), settings))
    folder = project.state("tokens") / key
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            made = Path(scratch, key)
            made.mkdir()
            _Scanner(recipe, tokenizer, made).run(path)
            if not folder.exists():  # another process may have got there first
                made.rename(folder)
        for old in sorted(folder.parent.glob("[!.]*"), key=os.path.getmtime)[:-_SCANS_KEPT]:
            shutil.rmtree(old, ignore_errors=True)
        for scrap in folder.parent.glob(".*"):  # of a scan that was killed
            with contextlib.suppress(OSError):
                if time.time() - scrap.stat().st_mtime > _LONGEST_SCAN_SECONDS:
                    shutil.rmtree(scrap)
    os.utime(folder)
    summary = msgspec.json.decode((folder / "summary.json").read_bytes(), type=Summary)
    return Scan(path, sha256, folder, summary)


def _identity(tokenizer: Tokenizer) -> tuple[object, ...]:
    for_tools = None if tokenizer.template_problem else tokenizer.template.tool_source
    return tokenizer.fingerprint, for_tools, tokenizer.opening_ids


@cache
def _code_version() -> str:
    """Of all the code that turns a file into tokens."""
    package = Path(__file__).parent.parent
    sources = [*package.glob("data/*.py"), *package.glob("model/*.py")]
    sources += [package / "base/textfile.py", package / "workers/token_store.py"]
    libraries = (tokenizers.__version__, jinja2.__version__, msgspec.__version__)
    return fingerprint([hash_file(source) for source in sorted(sources)], libraries)


class _Scanner:
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer | None, folder: Path):
        self._folder = folder
        self._limit = recipe.model.max_seq_length
        self._completions_only = recipe.training.train_on_completions_only
        self._summary = Summary(curated=Counter(), lengths=Counter())
        self._identities = array("Q")
        self._batch: list[tuple[int, Row]] = []
        self._batch_size = 0
        self._encoder = None
        if tokenizer:
            self._encoder = Encoder(tokenizer, completions_only=self._completions_only)
            # The recipe's own special tokens are there to be typed.
            meant = {*tokenizer.trained_ids} - tokenizer.stop_ids
            self._control = any_of(t for n, t in tokenizer.control_tokens.items() if n not in meant)
            self._bos, self._opening = tokenizer.id_of("bos_token"), tokenizer.opening_ids
        self._renders_chats = tokenizer is not None and not tokenizer.template_problem

    def run(self, path: Path) -> None:
        with TokenWriter(self._folder) as self._tokens, progress(f"Checking {path.name}") as bar:
            try:
                for record in read_records(path):
                    self._add(record)
                    bar.update()
            except BadFile as error:
                self._summary.records += 1
                self._note("data.syntax", error.line or 1, error.reason, error.fix)
            self._encode_batch()
        self._summary.largest_id = _largest_id(self._folder / "ids")
        for tally in self._summary.problems.values():
            tally.lines.sort()
        (self._folder / "identities").write_bytes(self._identities.tobytes())
        (self._folder / "summary.json").write_bytes(msgspec.json.encode(self._summary))

    def _note(self, code: str, line: int, reason: str, fix: str | None = None) -> None:
        tally = self._summary.problems.setdefault(code, Tally(reason, fix=fix))
        tally.count += 1
        if len(tally.lines) < MOST_LINES:
            tally.lines.append(line)

    def _add(self, record: Record) -> None:
        line, row, error = record
        self._summary.records += 1
        try:
            if error:
                raise BadRow(error, "data.syntax")
            validate(row)
        except BadRow as problem:
            self._note(problem.code, line, problem.reason, problem.fix)
            return
        self._identities.extend((line, row_digest(row), prompt_digest(row)))
        self._summary.with_expectation += "expected" in row
        if not is_synthetic(row):
            self._summary.curated[category_of(row)] += 1
        if is_document(row):
            self._summary.documents += 1
            self._queue(line, row, len(row["text"]))
            return
        self._summary.chats += 1
        messages = row["messages"]
        if self._renders_chats:
            texts = [message.get("content") or "" for message in messages]
            texts += [reasoning_of(message) or "" for message in messages if len(message) > 2]
            if typed := self._control.search(said := "\n".join(texts)):
                self._note("data.special-token", line, f"{typed[0]} is typed into a message")
            self._queue(line, row, len(said))
        else:
            self._note_extras(line, row)

    def _note_extras(self, line: int, row: Row) -> None:
        messages = row["messages"]
        if all(len(message) <= 2 for message in messages):
            return
        if not row.get("tools") and (
            calls := [c for m in messages for c in m.get("tool_calls") or ()]
        ):
            # Some datasets describe their tools in the system prompt.
            system = messages[0]["content"] if messages[0]["role"] == "system" else ""
            if (name := function_name(calls[0]) or "") not in system:
                self._note(
                    "data.undefined-tool", line, f"{name:.60} is called, and no tool is defined"
                )
        answers = [weight_of(m) for m in messages if m["role"] == "assistant"]
        others = [weight_of(m) for m in messages if m["role"] != "assistant"]
        if partial := [weight for weight in answers if weight not in (None, 0, 1)]:
            self._note("data.weight", line, f"an answer's weight of {partial[0]:g} counts as 1")
        elif self._completions_only and any(others):
            self._note(
                "data.weight", line, "a turn that is no answer asks to be trained, and is not"
            )
        elif self._completions_only and all(weight == 0 for weight in answers):
            self._note("data.weight", line, "no answer is trained, so the row is left out")

    def _queue(self, line: int, row: Row, size: int) -> None:
        if self._encoder:
            self._batch.append((line, row))
            self._batch_size += size
            if len(self._batch) >= _BATCH_ROWS or self._batch_size >= _BATCH_CHARACTERS:
                self._encode_batch()

    def _encode_batch(self) -> None:
        if self._encoder and self._batch:
            results = self._encoder.encode([row for _, row in self._batch])
            for (line, row), result in zip(self._batch, results, strict=True):
                if isinstance(result, BadRow):
                    self._note(result.code, line, result.reason)
                elif is_document(row):
                    self._store_document(line, result)
                else:
                    self._note_extras(line, row)
                    self._store_chat(line, result)
        self._batch, self._batch_size = [], 0

    def _store_document(self, line: int, example: Example) -> None:
        self._note_end(line, example, "the tokenizer has no token to end a document with")
        self._summary.split += len(example.ids) > self._limit
        for ids in windows(example.ids, self._limit, self._opening):
            self._summary.lengths[len(ids)] += 1
            self._store(ids, example.trained[: len(ids)])

    def _store_chat(self, line: int, example: Example) -> None:
        ids, trained = example.ids, example.trained
        self._summary.rendered += 1
        self._summary.lengths[len(ids)] += 1
        self._note_end(line, example, "the answer does not end in a stop token")
        if example.dropped:
            reason = f"the chat template leaves out the reasoning of message {example.dropped}"
            self._note("data.reasoning-dropped", line, reason)
        if len(ids) > 1 and ids[0] == ids[1] == self._bos:
            self._note("data.double-bos", line, "the beginning-of-sequence token comes twice")
        if len(ids) > self._limit:
            self._note("data.truncated", line, f"it has {len(ids):,} tokens")
            ids, trained = ids[: self._limit], trained[: self._limit]
        self._store(ids, trained)

    def _note_end(self, line: int, example: Example, reason: str) -> None:
        if not example.stops:
            self._note("data.no-eos", line, reason)
        elif example.end_token is not None:
            self._summary.end_tokens.add(example.end_token)

    def _store(self, ids: array[int], trained: bytearray) -> None:
        if learnt := trained.count(1, 1):  # nothing predicts the first token
            self._summary.kept += 1
            self._summary.trained_tokens += learnt
            self._tokens.add(ids, trained)
        else:
            self._summary.untrained += 1


def _largest_id(path: Path) -> int:
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(1 << 22), b"")
        return max((int(np.frombuffer(block, np.uint32).max()) for block in blocks), default=0)
