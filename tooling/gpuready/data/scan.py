"""The scan of a run's data: each of its datasets, and what the trainer is left with."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpuready.base.errors import UserError
from gpuready.data.cache import cached
from gpuready.data.lengths import Lengths
from gpuready.data.measure import MOST_PLACES, Measured, Summary, Tally, measure, nothing_measured
from gpuready.data.record import Row
from gpuready.data.rows.counts import Counts, joined
from gpuready.data.rows.faults import QUIETLY_DROPPED, Effect, Fault, Unchecked
from gpuready.data.rows.format import Content, Example, Format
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
    complete: bool  # if not, only a part was read and these are lower bounds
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
        most = self._mixture()
        for number, scan in enumerate(self.opened):
            if scan.reader and not scan.stopped and (scan.format or not scan.reader.first_row):
                self._read(number, scan, scan.reader, most.get(scan.source))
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

    def _read(self, number: int, scan: SourceScan, reader: Reader, most: int | None) -> None:
        form = scan.format or _Unknown()

        def run(store: Path | None) -> Measured:
            rows = Judge(form, encodes=scan.is_encoded).rows(reader.rows(most))
            return measure(scan.name, form, rows, store if self.rules.stores_tokens else None)

        if (rules := self.rules.fingerprint()) is None or (files := reader.fingerprint()) is None:
            scan.measured = run(None)
        else:
            template = getattr(form.template, "source", form.template)
            tokens = scan.is_encoded and (form.tokenizer.fingerprint, repr(template), self.limit)
            depends_on = (rules, number, scan.source.entry, files, most, tokens)
            kind = "tokens" if self.rules.stores_tokens else "scans"
            parent = self._project.state(kind)
            scan.folder = cached(parent, depends_on, lambda to: run(to).save(to), _KEPT[kind])
            scan.measured = Measured.load(scan.folder)
        scan.stopped = scan.summary.stopped
        if scan.summary.unchecked:
            scan.unchecked = Unchecked(*scan.summary.unchecked)

    def _mixture(self) -> dict[DataSource, int]:
        """How many rows each source gives, where they are mixed in fixed shares."""
        shares = {s: share for s in self.rules.sources if (share := s.share) is not None}
        if not any(shares.values()):
            return {}
        try:
            rounds = min(
                sum(1 for _ in scan.reader.rows()) / share
                for scan in self.opened
                if (share := shares.get(scan.source)) and scan.reader
            )
        except (Fault, Unchecked, ValueError):
            return {}  # the pass itself meets the same and reports it
        return {source: round(share * rounds) for source, share in shares.items()}

    @cached_property
    def divided(self) -> tuple[Counts, Counts]:
        """The kept and the dropped examples, for training and for evaluation."""
        train, held = self.rules.divide([scan.measured.examples for scan in self.training])
        apart = (scan.measured.examples for scan in self.scans if scan.source.is_eval)
        return train, joined([held, *apart])

    @property
    def approximate(self) -> str | None:
        """Why the tokens may differ from the trainer's."""
        formats = (scan.format.approximate for scan in self.scans if scan.format)
        return next(filter(None, (*(s.summary.approximate for s in self.scans), *formats)), None)

    @cached_property
    def lengths(self) -> Lengths:
        """Of every example, before it is cut."""
        return Lengths(scan.summary.lengths for scan in self.scans)

    @cached_property
    def sequences(self) -> Counter[int]:
        """How many training sequences there are of each length, after cutting and packing."""
        train, _ = self.divided
        packed = self.rules.packed(train, self.limit)
        return Counter(train["longest"][train["kept"]].tolist() if packed is None else packed)

    @cached_property
    def totals(self) -> Totals | None:
        """None if no training row could be tokenized."""
        if not any(scan.summary.lengths for scan in self.training):
            return None
        train, evaluation = self.divided
        kept = train["kept"]
        tokens, trained, unpacked = (
            int(train[name][kept].sum(dtype=int)) for name in ("tokens", "trained", "longest")
        )
        # Packing plain text loses its remainders.
        lost = unpacked - sum(length * count for length, count in self.sequences.items())
        return Totals(
            rows=int(kept.sum()),
            dropped=sum(scan.summary.dropped for scan in self.scans),
            tokens=tokens - lost,
            trained_tokens=trained - lost,
            sequences=self.sequences.total(),
            longest=max(self.sequences, default=0),
            eval_rows=int(evaluation["kept"].sum()),
            complete=all(s.is_encoded and not (s.unchecked or s.stopped) for s in self.training),
            exact=not (self.approximate or self.rules.estimated),
        )


class _Unknown(Format):
    """For a dataset of which no row can be read, so that none shows its format."""

    def read(self, row: Row) -> Content:
        raise QUIETLY_DROPPED

    def encode_batch(self, contents: Sequence[Content]) -> list[list[Example]]:
        return []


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
