"""The scan of a run's data: each of its datasets, and what the trainer is left with."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpuready.base.errors import UserError
from gpuready.data.cache import cached
from gpuready.data.lengths import Lengths
from gpuready.data.measure import MOST_PLACES, Measured, Summary, Tally, measure, nothing_measured
from gpuready.data.rows.common import CommonFormat, Long, token_ids
from gpuready.data.rows.counts import Counts, hold_out, joined, packed
from gpuready.data.rows.faults import Effect, Fault, Unchecked
from gpuready.data.rows.format import Format
from gpuready.data.rows.judge import Judge
from gpuready.data.rows.rules import RowRules
from gpuready.data.rows.sources import DataSource, Reader
from gpuready.data.rows.tokenizer import RowTokenizer
from gpuready.findings import Place
from gpuready.model.errors import ModelError
from gpuready.model.tokenizer import Tokenizer
from gpuready.plan.run_plan import Setting
from gpuready.project import Project

_KEPT = {"tokens": 6, "scans": 64}  # a scan with its tokens is as large as the data
_REMOVE = "remove them from one side"
_REPEATED = Fault(
    "data.duplicates", "the row repeats an earlier one", "remove the repeats", (), Effect.NONE
)
_LEAKED = Fault("data.leakage", "the training set has the same row", _REMOVE, (), Effect.SPOILS)
_LEAKED_PROMPT = Fault(
    "data.leakage", "the training set has the same prompt", _REMOVE, (), Effect.NONE
)


@dataclass
class SourceScan:
    source: DataSource
    reader: Reader | None = None
    format: Format | None = None
    template: str | None = None
    template_fault: Fault | None = None
    is_encoded: bool = False
    stopped: Tally | None = None  # where the trainer could not read on
    unchecked: Unchecked | None = None  # where we could not
    measured: Measured = field(default_factory=nothing_measured)
    folder: Path | None = None  # where it is kept, with its tokens if the trainer reads those

    @property
    def name(self) -> str:
        return self.source.name.value

    @property
    def summary(self) -> Summary:
        return self.measured.summary

    @property
    def rows(self) -> int:
        return len(self.measured.rows)

    @property
    def stands_in(self) -> bool:
        return bool(self.format and self.format.stands_in)

    def places(self, numbers: Iterable[int]) -> list[Place]:
        rows = self.measured.rows[list(numbers)]
        found = [(self.summary.files[row["file"]], int(row["line"])) for row in rows]
        return self.reader.places(found) if self.reader and found else []

    def note(self, fault: Fault, has_it: NDArray[np.bool_]) -> None:
        if len(numbers := np.flatnonzero(has_it)):
            self.summary.tallies.append(tally := Tally.of(fault))
            tally.count, tally.rows = len(numbers), numbers[:MOST_PLACES].tolist()


@dataclass(frozen=True, kw_only=True)
class Totals:
    """Of the training set as the trainer prepares it."""

    rows: int  # kept; each piece of a long text is one
    dropped: int  # rows of the data, eval rows too, that the trainer leaves out
    tokens: int  # after cutting, and for both sides of a pair
    trained_tokens: int
    sequences: int  # that batches are made of, after packing
    longest: int
    eval_rows: int
    complete: bool  # if not, only a part was read, or the trainer resamples what was
    exact: bool


class DataScan:
    def __init__(
        self,
        project: Project,
        rules: RowRules,
        length: Setting[int | None],
        load_tokenizer: Callable[[], Tokenizer],
    ):
        self.rules, self.length = rules, length
        self._project, self._load_tokenizer = project, load_tokenizer
        self.limit: int = (length.value or sys.maxsize) - rules.reserved

    @cached_property
    def tokenizer(self) -> RowTokenizer | None:
        """The rows can be checked in part even when the model cannot be had."""
        try:
            return self.rules.tokenizer(self._load_tokenizer())
        except UserError:
            return None

    @cached_property
    def opened(self) -> list[SourceScan]:
        """Each source with its format and template, and no more read than that takes."""
        return [self._open(source) for source in self.rules.sources]

    def _open(self, source: DataSource) -> SourceScan:
        scan, first = SourceScan(source), None
        try:
            scan.reader, first = (reader := source.open()), reader.first_row
        except Fault as fault:
            scan.stopped = Tally.of(fault)
        except Unchecked as unchecked:
            scan.unchecked = unchecked
        try:
            scan.format = source.choose_format(first)
        except Fault as fault:
            scan.stopped = scan.stopped or Tally.of(fault)
        except Unchecked as unchecked:
            scan.unchecked = scan.unchecked or unchecked
        try:
            if scan.format and self.tokenizer:
                scan.template, scan.is_encoded = scan.format.bind(self.tokenizer, self.limit), True
        except Fault as fault:
            scan.template_fault = fault
        except ModelError as error:
            scan.template_fault = Fault(error.code, error.message, str(error.fix))
        return scan

    @cached_property
    def scans(self) -> list[SourceScan]:
        """Every row is read."""
        for number, scan in enumerate(self.opened):
            if scan.reader and not scan.stopped and (scan.format or not scan.reader.first_row):
                self._read(number, scan, scan.reader)
        training = [scan for scan in self.opened if not scan.source.is_eval]
        held = [scan for scan in self.opened if scan.source.is_eval]
        for peers in (training, held):
            _note_repeats(peers, drop=self.rules.removes_duplicates)
        for scan in held:
            _note_leaks(scan, training)
        return self.opened

    @property
    def training(self) -> list[SourceScan]:
        return [scan for scan in self.scans if not scan.source.is_eval]

    def _read(self, number: int, scan: SourceScan, reader: Reader) -> None:
        form = scan.format or CommonFormat(token_ids, Long.KEEP)  # with no format, no row parses

        def run(store: Path | None) -> Measured:
            rows = Judge(form, encodes=scan.is_encoded).rows(reader.rows())
            return measure(scan.name, form, rows, store if self.rules.stores_tokens else None)

        if (rules := self.rules.fingerprint()) is None or (files := reader.fingerprint()) is None:
            scan.measured = run(None)
        else:
            template = form.template and (form.template.source, form.stands_in)
            tokens = scan.is_encoded and (form.tokenizer.fingerprint, template, self.limit)
            depends_on = (rules, number, scan.source.entry, files, tokens)
            kind = "tokens" if self.rules.stores_tokens else "scans"
            parent = self._project.state(kind)
            scan.folder = cached(parent, depends_on, lambda to: run(to).save(to), _KEPT[kind])
            scan.measured = Measured.load(scan.folder)
        scan.stopped = scan.summary.stopped
        if scan.summary.unchecked:
            scan.unchecked = Unchecked(*scan.summary.unchecked)

    @cached_property
    def divided(self) -> tuple[Counts, Counts]:
        """The kept examples, for training and for evaluation."""
        train, apart = (
            joined(scan.measured.examples for scan in self.scans if scan.source.is_eval == is_eval)
            for is_eval in (False, True)
        )
        train, held = hold_out(train[train["kept"]], self.rules.held_out)
        return train, joined([held, apart[apart["kept"]]])

    @property
    def approximate(self) -> str | None:
        """Why the tokens may differ from the trainer's."""
        formats = [scan.format for scan in self.opened if scan.format and scan.is_encoded]
        return max(formats, key=lambda form: form.stands_in).approximate if formats else None

    @cached_property
    def lengths(self) -> Lengths:
        """Of every example, before it is cut."""
        return Lengths(scan.summary.lengths for scan in self.scans)

    @cached_property
    def sequences(self) -> Counter[int]:
        """How many training sequences there are of each length, after cutting and packing."""
        lengths = self.divided[0]["longest"].tolist()
        return Counter(packed(lengths, self.limit) if self.rules.packs else lengths)

    @cached_property
    def totals(self) -> Totals | None:
        """None if no training row could be tokenized."""
        if not any(scan.summary.lengths for scan in self.training):
            return None
        train, evaluation = self.divided
        is_read = all(s.is_encoded and not (s.unchecked or s.stopped) for s in self.training)
        return Totals(
            rows=len(train),
            dropped=sum(scan.summary.dropped for scan in self.scans),
            tokens=int(train["tokens"].sum(dtype=int)),
            trained_tokens=int(train["trained"].sum(dtype=int)),
            sequences=self.sequences.total(),
            longest=max(self.sequences, default=0),
            eval_rows=len(evaluation),
            complete=is_read and not self.rules.resampled,
            exact=self.rules.stores_tokens,
        )


def _note_repeats(peers: list[SourceScan], *, drop: bool) -> None:
    """A trainer that drops repeats looks across its datasets."""
    earlier = np.empty(0, np.uint64)
    for scan in peers:
        digests, examples = scan.measured.rows["digest"], scan.measured.examples
        repeats = digests != 0
        repeats[np.unique(digests, return_index=True)[1]] = False
        if drop:
            repeats |= np.isin(digests, earlier) & (digests != 0)
            earlier = np.concatenate([earlier, digests])
            examples["kept"] &= ~repeats[examples["row"]]
            scan.summary.dropped += int(repeats.sum())
        else:
            scan.note(_REPEATED, repeats)


def _note_leaks(held: SourceScan, training: list[SourceScan]) -> None:
    def is_trained(column: str) -> NDArray[np.bool_]:
        own = held.measured.rows[column]
        seen = np.concatenate([own[:0], *(scan.measured.rows[column] for scan in training)])
        found: NDArray[np.bool_] = np.isin(own, seen) & (own != 0)
        return found

    held.note(_LEAKED, whole := is_trained("digest"))
    held.note(_LEAKED_PROMPT, is_trained("prompt") & ~whole)
