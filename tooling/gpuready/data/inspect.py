"""One row as the trainer will give it to the model."""

from __future__ import annotations

import itertools
import json
import re
from dataclasses import dataclass, field
from typing import Any

from gpuready.base.console import paint, printable
from gpuready.base.errors import UserError
from gpuready.data.measure import Tally
from gpuready.data.rows.faults import Effect, Fault
from gpuready.data.rows.format import CUT, TRAINED, Example, Format, Tokens
from gpuready.data.rows.judge import Judge, Judged
from gpuready.data.rows.tokenizer import RowTokenizer
from gpuready.data.scan import DataScan, SourceScan
from gpuready.workers.token_store import IGNORED_LABEL

_KINDS = ("context", "trained", "cut")
_MARKS = {"context": ("", ""), "trained": ("⟦", "⟧"), "cut": ("✂", "")}
_STYLES = {"trained": "green", "cut": "red"}


@dataclass(frozen=True)
class ShownSequence:
    where: str
    input_ids: list[int]
    labels: list[int]
    parts: list[tuple[str, str]]  # context, trained or cut, with its text
    cut: int

    def render(self, *, colour: bool) -> str:
        trained = sum(label != IGNORED_LABEL for label in self.labels)
        heading = (
            f"{self.where}: {len(self.input_ids):,} tokens, of which the"
            f" {trained:,} in ⟦ ⟧ are trained"
        )
        heading += f"; {self.cut:,} more, after ✂, are cut off" if self.cut else ""
        body = ""
        for kind, text in self.parts:
            marked = printable(text).join(_MARKS[kind])
            body += paint(marked, _STYLES[kind]) if colour and kind in _STYLES else marked
        return f"{printable(heading)}\n\n{body}"

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "parts": [{"kind": kind, "text": text} for kind, text in self.parts]}


@dataclass(frozen=True)
class Inspection:
    where: str
    sequences: list[ShownSequence]  # two for a pair, and more for a long text
    dropped: bool
    notes: list[str]
    texts: list[str] = field(default_factory=list)  # by which to find it in the real batches

    def render(self, *, colour: bool) -> str:
        shown = [sequence.render(colour=colour) for sequence in self.sequences] or [self.where]
        return "\n\n".join([*shown, *map(printable, self.notes)])

    def to_json(self) -> dict[str, Any]:
        """The first sequence is at the top too."""
        each = [sequence.to_json() for sequence in self.sequences]
        own = {"where": self.where, "dropped": self.dropped, "notes": self.notes}
        empty = ShownSequence(self.where, [], [], [], 0).to_json()
        return {**(each or [empty])[0], **own, "sequences": len(each), "each": each}


def inspect_row(data: DataScan, line: int, *, evaluation: bool, file: str = "") -> Inspection:
    """From the first file that has `file` in its name, and a row on that line or of that number."""
    if refusal := next((fault for fault in data.rules.faults if fault.blocks()), None):
        raise UserError(refusal.detail, refusal.fix)
    scans = [scan for scan in data.opened if scan.source.is_eval == evaluation]
    if not scans:
        fix = "leave out --eval: any rows that are split off are in the training data's files"
        raise UserError("the run has no eval dataset", fix if evaluation else None)
    try:
        for by_line, scan in itertools.product((True, False), scans):
            if (judged := _find(scan, line, file, by_line=by_line)) and scan.format and scan.reader:
                places = scan.reader.places([(judged.row.file, judged.row.line)])
                found = _describe(data, scan.format, judged, " from ".join(map(str, places)))
                if not by_line:  # as in an indented array
                    found.notes.append(f"No row begins on line {line}, so this is row {line}.")
                return found
    except Fault as fault:
        raise _error(fault) from None
    names = file or ", ".join(scan.name for scan in scans)
    raise UserError(f"no row begins on line {line} of {names}", "name a line that holds one")


def _error(fault: Fault | Tally) -> UserError:
    return UserError(fault.reason, fault.fix)


def _find(scan: SourceScan, line: int, file: str, *, by_line: bool) -> Judged | None:
    obstacle = _error(scan.stopped) if scan.stopped else scan.unchecked
    if not scan.reader:
        if file not in scan.name:
            return None
        raise obstacle or AssertionError
    numbered = enumerate((row for row in scan.reader.rows() if file in row.file), 1)
    rows = (row for number, row in numbered if (row.line if by_line else number) == line)
    if (row := next(rows, None)) is None:
        return None
    if not (scan.format and scan.is_encoded):
        raise scan.template_fault or obstacle or row.fault or AssertionError
    return next(Judge(scan.format, encodes=True).rows([row]))


def _describe(data: DataScan, form: Format, judged: Judged, where: str) -> Inspection:
    title, examples = data.rules.title, judged.examples
    faults = list(dict.fromkeys(fault for example in examples for fault in example.faults))
    if stop := next((fault for fault in faults if fault.effect is Effect.STOPS), None):
        raise UserError(f"{where}: {title} stops here: {_why(data, stop)}", stop.fix)
    dropped = not any(example.is_kept for example in examples)
    notes = [
        f"{title} drops this row: {_why(data, fault)}."
        if fault.effect is Effect.DROPS
        else f"Note: {fault.reason}."
        for fault in faults
        if (dropped if fault.effect is Effect.DROPS else fault.reason)
    ]
    notes += [f"Its tokens are approximate: {form.approximate}."] if form.approximate else []
    sequences = [
        _sequence(where + name, form.tokenizer, tokens, example.is_kept)
        for number, example in enumerate(examples, 1)
        for name, tokens in _named(example, f", part {number}" if len(examples) > 1 else "")
    ]
    kept = "".join(text for s in sequences[:1] for kind, text in s.parts if kind != "cut")
    written = json.dumps(judged.row.value, ensure_ascii=False, default=str)
    texts = [text.strip()[:80] for text in re.findall(r'(?<=: ")[^"\\]+', written)]
    return Inspection(where, sequences, dropped, notes, [text for text in texts if text in kept])


def _why(data: DataScan, fault: Fault) -> str:
    if fault.code == "data.truncated":
        return f"it is longer than {data.length.key} {data.length.value:,}"
    return fault.reason


def _named(example: Example, name: str) -> list[tuple[str, Tokens]]:
    names = (", chosen", ", rejected") if len(example.sequences) == 2 else (name,)
    return list(zip(names, example.sequences, strict=False))


def _sequence(where: str, tokenizer: RowTokenizer, tokens: Tokens, is_kept: bool) -> ShownSequence:
    marked = list(
        zip(tokens.marks if is_kept else [CUT] * len(tokens.ids), tokens.ids, strict=True)
    )
    kept = [(mark, number) for mark, number in marked if mark != CUT]
    return ShownSequence(
        where,
        [number for _, number in kept],
        [number if mark == TRAINED else IGNORED_LABEL for mark, number in kept],
        [
            (_KINDS[mark], tokenizer.decode([number for _, number in run]))
            for mark, run in itertools.groupby(marked, lambda pair: pair[0])
        ],
        len(marked) - len(kept),
    )
