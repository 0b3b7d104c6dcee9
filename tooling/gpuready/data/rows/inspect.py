"""One row as another trainer will give it to the model."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from gpuready.base.console import printable
from gpuready.base.errors import UserError
from gpuready.data.inspect import Inspection
from gpuready.data.rows.faults import Effect, Fault, Unchecked
from gpuready.data.rows.format import CUT, TRAINED, Example, Tokens
from gpuready.data.rows.judge import Judged, judge
from gpuready.data.rows.scan import RowScan, SourceScan
from gpuready.data.rows.tokenizer import RowTokenizer
from gpuready.workers.token_store import IGNORED_LABEL

_KINDS = ("context", "trained", "cut")


@dataclass(frozen=True)
class RowInspection:
    where: str
    sequences: list[Inspection]  # two for a pair, and more for a long text
    dropped: bool
    notes: list[str]

    def render(self, *, colour: bool) -> str:
        shown = [sequence.render(colour=colour) for sequence in self.sequences] or [self.where]
        return "\n\n".join([*shown, *map(printable, self.notes)])

    def to_json(self) -> dict[str, Any]:
        """The first sequence is at the top, as for a recipe."""
        each = [sequence.to_json() for sequence in self.sequences]
        empty = Inspection(self.where, [], [], [], 0).to_json()
        return {**(each or [empty])[0], **vars(self), "sequences": len(each), "each": each}


def inspect_row(
    scan: RowScan, line: int, *, evaluation: bool, file: str | None = None
) -> RowInspection:
    """From the first file that has `file` in its name, and a row on that line or of that number."""
    if refusal := next((fault for fault in scan.rules.faults if fault.blocks()), None):
        raise UserError(refusal.detail, refusal.fix)
    sources = [s for s in scan.opened if s.source.is_eval == evaluation]
    if not sources:
        fix = "rows that are split off are in the training data's files: leave out --eval"
        raise UserError("the config names no eval dataset", fix if evaluation else None)
    try:
        for by_line, source in itertools.product((True, False), sources):
            if judged := _find(source, line, file or "", by_line=by_line):
                assert source.format is not None
                found = _describe(scan, source.format.tokenizer, judged, source.format.approximate)
                if not by_line:  # as in an indented array
                    found.notes.append(f"No row begins on line {line}, so this is row {line}.")
                return found
    except (Fault, Unchecked) as error:
        raise UserError(error.reason, error.fix) from None
    names = file or ", ".join(source.source.name.value for source in sources)
    raise UserError(f"no row begins on line {line} of {names}", "name a line that holds one")


def _find(scan: SourceScan, line: int, file: str, *, by_line: bool) -> Judged | None:
    if not scan.reader:
        if file and file not in scan.source.name.value:
            return None
        raise scan.stopped or scan.unchecked or AssertionError
    numbered = enumerate((row for row in scan.reader.rows() if file in row.place.file), 1)
    rows = (row for number, row in numbered if (row.place.line if by_line else number) == line)
    if (row := next(rows, None)) is None:
        return None
    if not (scan.format and scan.is_encoded):
        raise scan.template_fault or scan.stopped or scan.unchecked or row.fault or AssertionError
    return next(judge(scan.format, [row], encode=True))


def _describe(
    scan: RowScan, tokenizer: RowTokenizer, judged: Judged, approximate: str | None
) -> RowInspection:
    where, examples = str(judged.row.place), judged.examples
    faults = list(dict.fromkeys(fault for example in examples for fault in example.faults))
    if stop := next((f for f in faults if f.effect is Effect.STOPS), None):
        raise UserError(f"{where}: {scan.rules.title} stops here: {_why(scan, stop)}", stop.fix)
    dropped = not any(example.is_kept for example in examples)
    notes = [
        f"{scan.rules.title} drops this row: {_why(scan, fault)}."
        if fault.effect is Effect.DROPS
        else f"Note: {fault.reason}."
        for fault in faults
        if (dropped if fault.effect is Effect.DROPS else fault.reason)
    ]
    notes += [f"Approximate: {approximate}."] if approximate else []
    sequences = [
        _sequence(where + name, tokenizer, tokens, example.is_kept)
        for number, example in enumerate(examples, 1)
        for name, tokens in _named(example, f", part {number}" * (len(examples) > 1))
    ]
    return RowInspection(where, sequences, dropped, notes)


def _why(scan: RowScan, fault: Fault) -> str:
    limit = scan.plan.max_seq_length
    if fault.code == "data.truncated":
        return f"it is longer than {limit.key} {limit.value:,}"
    return fault.reason or "it is empty or too short"


def _named(example: Example, name: str) -> list[tuple[str, Tokens]]:
    names = (", chosen", ", rejected") if len(example.sequences) == 2 else (name,)
    return list(zip(names, example.sequences, strict=False))


def _sequence(where: str, tokenizer: RowTokenizer, tokens: Tokens, is_kept: bool) -> Inspection:
    marked = list(
        zip(tokens.marks if is_kept else [CUT] * len(tokens.ids), tokens.ids, strict=True)
    )
    kept = [(mark, number) for mark, number in marked if mark != CUT]
    return Inspection(
        where,
        [number for _, number in kept],
        [number if mark == TRAINED else IGNORED_LABEL for mark, number in kept],
        [
            (_KINDS[mark], tokenizer.decode([number for _, number in run]))
            for mark, run in itertools.groupby(marked, lambda pair: pair[0])
        ],
        len(marked) - len(kept),
    )
