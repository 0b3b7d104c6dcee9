"""One pass over a dataset's rows, which gathers all that the checks ask of it."""

from __future__ import annotations

import contextlib
import struct
from array import array
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpuready.base.console import progress
from gpuready.data.rows.counts import COUNTS, Counts
from gpuready.data.rows.faults import Effect, Fault, Unchecked
from gpuready.data.rows.format import TRAINED, Example, Format
from gpuready.data.rows.judge import Judged
from gpuready.findings import Place
from gpuready.workers.token_store import TokenWriter

MOST_PLACES = 50  # named for each fault; all are counted
# For each row. A digest of 0 is for a row that is not trained on, or that has no prompt.
ROWS = np.dtype([("file", "u4"), ("line", "u4"), ("digest", "u8"), ("prompt", "u8")])
_ROW, _COUNT = struct.Struct("=IIQQ"), struct.Struct("=?iiii")
_LAST_TOKENS = 3  # among which an answer's end token is looked for


class Tally(msgspec.Struct):
    """The rows that have one fault, with the reason and the remedy of the first."""

    code: str
    effect: Effect
    reason: str
    fix: str
    where: tuple[Place, ...] = ()
    count: int = 0
    rows: list[int] = []  # the first few, by number

    @classmethod
    def of(cls, fault: Fault) -> Tally:
        return cls(fault.code, fault.effect, fault.reason, fault.fix, fault.where)


class Summary(msgspec.Struct, kw_only=True):
    files: list[str] = []
    dropped: int = 0
    tallies: list[Tally] = []
    lengths: dict[int, int] = {}  # the number of examples of each length, before cutting
    largest_id: int = 0
    end_tokens: set[int] = set()  # that end a row, and are trained
    learns_to_stop: bool = False  # some answer keeps its end token, or a row is plain text
    stopped: Tally | None = None  # where the trainer could not read on
    unchecked: tuple[str, str | None] | None = None  # why we could not, and the remedy


class Measured(NamedTuple):
    summary: Summary
    rows: NDArray[np.void]
    examples: Counts

    def save(self, folder: Path) -> None:
        (folder / "summary.json").write_bytes(msgspec.json.encode(self.summary, enc_hook=str))
        self.rows.tofile(folder / "rows")
        self.examples.tofile(folder / "examples")

    @classmethod
    def load(cls, folder: Path) -> Measured:
        summary = msgspec.json.decode((folder / "summary.json").read_bytes(), type=Summary)
        rows, examples = folder / "rows", folder / "examples"
        return cls(summary, np.fromfile(rows, ROWS), np.fromfile(examples, COUNTS))


def nothing_measured() -> Measured:
    return Measured(Summary(), np.empty(0, ROWS), np.empty(0, COUNTS))


def measure(name: str, form: Format, rows: Iterable[Judged], store: Path | None) -> Measured:
    """The tokens that are kept go into `store`, if there is one."""
    with TokenWriter(store) if store else contextlib.nullcontext() as writer:
        one = _Pass(form, writer)
        try:
            with progress(f"Checking {name}") as bar:
                for judged in rows:
                    one.add(judged)
                    bar.update()
        except Fault as fault:
            one.summary.stopped = Tally.of(fault)
        except Unchecked as unchecked:
            one.summary.unchecked = unchecked.message, unchecked.fix
    return one.result()


class _Pass:
    def __init__(self, form: Format, writer: TokenWriter | None):
        self.summary = Summary(lengths=Counter())
        self._form, self._writer = form, writer
        self._files: dict[str, int] = {}
        self._tallies: dict[tuple[str, Effect], Tally] = {}
        self._rows, self._examples, self._number = bytearray(), bytearray(), 0

    def result(self) -> Measured:
        summary = self.summary
        summary.files, summary.tallies = list(self._files), list(self._tallies.values())
        rows, examples = np.frombuffer(self._rows, ROWS), np.frombuffer(self._examples, COUNTS)
        return Measured(summary, rows, examples)

    def add(self, judged: Judged) -> None:
        row, content, examples = judged
        faults = {(f.code, f.effect): f for example in examples for f in example.faults}
        for (code, effect), fault in faults.items():
            tally = self._tallies.setdefault((code, effect), Tally.of(fault))
            tally.count += 1
            tally.rows += [self._number] if tally.count <= MOST_PLACES else []
        any_kept = False
        for example in examples:
            any_kept |= (is_kept := example.is_kept)
            sizes = [tokens.kept for tokens in example.sequences]
            trained = sum(tokens.trained for tokens in example.sequences)
            longest = max(sizes, default=0)
            self._examples += _COUNT.pack(is_kept, sum(sizes), trained, longest, self._number)
            if sizes:
                self.summary.lengths[example.length] += 1
            if sizes and is_kept and content:
                self._add_tokens(example, content.prompt)
        if not any_kept and all(effect is not Effect.STOPS for _, effect in faults):
            self.summary.dropped += 1
        digests = self._form.digests(content) if content and any_kept else (0, 0)
        self._rows += _ROW.pack(
            self._files.setdefault(row.file, len(self._files)), row.line, *digests
        )
        self._number += 1

    def _add_tokens(self, example: Example, prompt: object) -> None:
        summary, tokenizer = self.summary, self._form.tokenizer
        for tokens in example.sequences:
            summary.largest_id = max(summary.largest_id, max(tokens.ids, default=0))
            if self._writer:
                kept = tokens.kept
                self._writer.add(cast("array[int]", tokens.ids[:kept]), tokens.marks[:kept])
        if self._form.stands_in or any(fault.code == "data.no-eos" for fault in example.faults):
            return
        tokens = example.sequences[0]
        last = zip(tokens.ids[-_LAST_TOKENS:], tokens.marks[-_LAST_TOKENS:], strict=True)
        if ends := [n for n, mark in last if mark == TRAINED and n in tokenizer.end_ids]:
            summary.end_tokens.add(next((n for n in ends if n in tokenizer.stop_ids), ends[-1]))
        if not summary.learns_to_stop:
            has_earlier_answers = isinstance(prompt, list) and len(prompt) > 2
            earlier = has_earlier_answers and tokens.has_trained(tokenizer.end_ids)
            summary.learns_to_stop = prompt is None or bool(ends) or earlier
