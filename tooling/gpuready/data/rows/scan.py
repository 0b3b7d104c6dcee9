"""One pass over each dataset of a run, and what the trainer is left with."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuready.base.errors import UserError
from gpuready.data.record import Row
from gpuready.data.rows.counts import COUNTS, Counts, joined
from gpuready.data.rows.faults import QUIETLY_DROPPED, Effect, Fault, Unchecked
from gpuready.data.rows.format import Format
from gpuready.data.rows.judge import Judged, judge
from gpuready.data.rows.reader import Reader, to_json
from gpuready.data.rows.rules import RowRules
from gpuready.data.rows.sources import DataSource
from gpuready.data.rows.tokenizer import RowTokenizer
from gpuready.findings import Place
from gpuready.model.errors import ModelError
from gpuready.model.tokenizer import Tokenizer
from gpuready.plan.run_plan import RunPlan
from gpuready.project import Project

_MOST_PLACES = 20
SAMPLED_ROWS = 64


@dataclass
class Tally:
    first: Fault
    count: int = 0
    places: list[Place] = field(default_factory=list)


class Sampled(NamedTuple):
    row: Row
    tokens: int
    longest: int  # of its sequences


@dataclass
class SourceScan:
    source: DataSource
    reader: Reader | None = None
    format: Format | None = None
    template: str | None = None
    template_fault: Fault | None = None
    is_encoded: bool = False
    stopped: Fault | None = None  # where the trainer could not read on
    unchecked: Unchecked | None = None  # where we could not
    rows: int = 0
    dropped: int = 0
    tallies: dict[tuple[str, Effect], Tally] = field(default_factory=dict)
    lengths: Counter[int] = field(default_factory=Counter)  # before cutting
    largest_id: int = 0
    counts: list[tuple[bool, bool, int, int, int]] = field(default_factory=list)
    digests: set[int] = field(default_factory=set)
    prompts: set[int] = field(default_factory=set)
    sample: list[Sampled] = field(default_factory=list)  # the longest first

    @property
    def examples(self) -> Counts:
        return np.array(self.counts, COUNTS)

    def note(self, fault: Fault, place: Place) -> None:
        if fault.code:
            tally = self.tallies.setdefault((fault.code, fault.effect), Tally(fault))
            tally.count += 1
            tally.places += [place] if tally.count <= _MOST_PLACES else []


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


class RowScan:
    def __init__(
        self,
        project: Project,
        rules: RowRules,
        plan: RunPlan,
        load_tokenizer: Callable[[], Tokenizer],
        *,
        offline: bool,
    ):
        self.rules, self.plan = rules, plan
        self._project, self._load_tokenizer, self._offline = project, load_tokenizer, offline
        self.limit: int = (plan.max_seq_length.value or sys.maxsize) - rules.reserved

    @cached_property
    def _tokenizer(self) -> RowTokenizer | None:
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
            strict = self.rules.strict_types
            reader = Reader(self._project, source, offline=self._offline, strict_types=strict)
            scan.reader, first = reader, reader.first_row
        except Fault as fault:
            scan.stopped = fault
        except Unchecked as unchecked:
            scan.unchecked = unchecked
        try:
            scan.format = source.choose_format(first)
        except Fault as fault:
            scan.stopped = scan.stopped or fault
        except Unchecked as unchecked:
            scan.unchecked = scan.unchecked or unchecked
        try:
            if scan.format and self._tokenizer:
                scan.template, scan.is_encoded = scan.format.bind(self._tokenizer, self.limit), True
        except Fault as fault:
            scan.template_fault = fault
        except ModelError as error:
            scan.template_fault = Fault(error.code, error.message, str(error.fix))
        return scan

    @cached_property
    def scans(self) -> list[SourceScan]:
        """Every row is read, those for training first."""
        most = self._mixture()
        for scan in sorted(self.opened, key=lambda scan: scan.source.is_eval):
            if not scan.reader or scan.stopped:
                continue
            rows = scan.reader.rows(most.get(scan.source))
            try:
                if scan.format:
                    for judged in judge(scan.format, rows, encode=scan.is_encoded):
                        self._record(scan, judged)
                elif not scan.reader.first_row:  # so nothing told us its format
                    for row in rows:
                        scan.rows += 1
                        scan.note(row.fault or QUIETLY_DROPPED, row.place)
            except Fault as fault:
                scan.stopped = fault
            except Unchecked as unchecked:
                scan.unchecked = unchecked
        return self.opened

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

    def _record(self, scan: SourceScan, judged: Judged) -> None:
        scan.rows += 1
        examples, place = judged.examples, judged.row.place
        faults = {(f.code, f.effect): f for example in examples for f in example.faults}
        kept = [example for example in examples if example.is_kept]
        if kept and judged.content and (repeat := self._repeat(scan, judged)):
            faults[repeat.code, repeat.effect] = repeat
            kept = [] if repeat is QUIETLY_DROPPED else kept
        for fault in faults.values():
            scan.note(fault, place)
        scan.dropped += not kept and all(effect is not Effect.STOPS for _, effect in faults)
        for example in examples:
            sizes = [tokens.kept for tokens in example.sequences]
            trained = sum(tokens.trained for tokens in example.sequences)
            is_kept = bool(kept) and example.is_kept
            scan.counts.append((bool(sizes), is_kept, sum(sizes), trained, max(sizes, default=0)))
            if sizes:
                scan.lengths[example.length] += 1
        if kept:
            sequences = [tokens for example in kept for tokens in example.sequences]
            scan.largest_id = max(scan.largest_id, 0, *(max(t.ids, default=0) for t in sequences))
            sizes = [tokens.kept for tokens in sequences]
            _sample(scan.sample, Sampled(judged.row.value, sum(sizes), max(sizes, default=0)))

    def _repeat(self, scan: SourceScan, judged: Judged) -> Fault | None:
        assert judged.content is not None
        prompt, answer, _ = judged.content
        if prompt is None and isinstance(answer, str) and not answer.strip():
            return None  # the blank lines of a text file
        digest, asked = hash(to_json(judged.content)), hash(to_json(prompt))
        peers = [s for s in self.opened if s.source.is_eval == scan.source.is_eval]
        if self.rules.removes_duplicates and any(digest in peer.digests for peer in peers):
            return QUIETLY_DROPPED
        repeated = digest in scan.digests
        scan.digests.add(digest)
        scan.prompts.add(asked)
        training = [s for s in self.opened if scan.source.is_eval and not s.source.is_eval]
        if any(digest in other.digests for other in training):
            return _LEAKED
        if prompt is not None and any(asked in other.prompts for other in training):
            return _LEAKED_PROMPT
        return _REPEATED if repeated else None

    @cached_property
    def divided(self) -> tuple[Counts, Counts]:
        """The kept and the dropped examples, for training and for evaluation."""
        train, held = self.rules.divide([s.examples for s in self.scans if not s.source.is_eval])
        return train, joined([held, *(s.examples for s in self.scans if s.source.is_eval)])

    @property
    def approximate(self) -> str | None:
        """Why the tokens may differ from the trainer's."""
        return next(
            (s.format.approximate for s in self.scans if s.format and s.format.approximate), None
        )

    @cached_property
    def totals(self) -> Totals | None:
        """None if no training row could be tokenized."""
        training = [scan for scan in self.scans if not scan.source.is_eval]
        if not any(scan.lengths for scan in training):
            return None
        train, evaluation = self.divided
        kept = train[train["kept"]]
        packed = self.rules.packed(train, self.limit)
        lengths = kept["longest"].tolist() if packed is None else packed
        tokens, trained = (int(kept[name].sum(dtype=int)) for name in ("tokens", "trained"))
        lost = 0 if packed is None else tokens - sum(packed)  # the remainders of plain text
        return Totals(
            rows=len(kept),
            dropped=sum(scan.dropped for scan in self.scans),
            tokens=tokens - lost,
            trained_tokens=trained - lost,
            sequences=len(lengths),
            longest=max(lengths, default=0),
            eval_rows=int(evaluation["kept"].sum()),
            complete=all(s.is_encoded and not (s.unchecked or s.stopped) for s in training),
            exact=not (self.approximate or self.rules.estimated),
        )

    def write_sample(self, folder: Path, sequences: int, longest: int) -> dict[str, Any] | None:
        """Real rows for that many sequences, and the keys that make the trainer read only them.

        The length limit is lowered to `longest`, or as near to that as the rows allow.
        """
        from gpuready.data.rows.sample import write_sample

        return write_sample(self, folder, sequences, longest)


_REMOVE = "remove them from one side"
_REPEATED = Fault(
    "data.duplicates", "the row repeats an earlier one", "remove the repeats", (), Effect.NONE
)
_LEAKED = Fault("data.leakage", "the training set has the same row", _REMOVE, (), Effect.SPOILS)
_LEAKED_PROMPT = Fault(
    "data.leakage", "the training set has the same prompt", _REMOVE, (), Effect.NONE
)


def _sample(sample: list[Sampled], new: Sampled) -> None:
    if sample and new.longest > sample[0].longest:
        sample[0], new = new, sample[0]
    if len(sample) < SAMPLED_ROWS:
        sample.append(new)
