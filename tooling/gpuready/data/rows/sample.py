"""A few real rows of each dataset, in files of their own, for a rehearsal."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from pathlib import Path
from typing import Any

from gpuready.data.record import Row
from gpuready.data.rows.counts import joined
from gpuready.data.rows.faults import Fault, Unchecked
from gpuready.data.rows.scan import SAMPLED_ROWS, RowScan, Sampled, SourceScan
from gpuready.data.rows.sources import DataSource

_MARGIN = 32  # tokens, in case the trainer's template is longer than the one that we counted with


def write_sample(
    scan: RowScan, folder: Path, sequences: int, longest: int
) -> dict[str, Any] | None:
    """None if no dataset has rows that can be written as JSON."""
    found = {s.source: _rows(s) for s in scan.scans if not s.source.is_eval}
    samples = {source: _within(rows, longest) for source, rows in found.items() if rows}
    if not samples:
        return None
    limit = min(scan.limit, max(longest, *(rows[0].longest + _MARGIN for rows in samples.values())))
    packs = scan.rules.packed(joined([]), limit) is not None
    share, paths = math.ceil(sequences / len(samples)), dict[DataSource, Path]()
    for source, rows in samples.items():
        # Packing may drop a last sequence that is not full.
        needed, lines = (share + 1) * limit if packs else share, []
        for sampled in itertools.cycle(rows):
            lines.append(json.dumps(sampled.row, default=str) + "\n")
            if (needed := needed - (max(sampled.tokens, 1) if packs else 1)) <= 0:
                break
        path = paths[source] = folder.absolute() / f"rows-{len(paths)}" / "train.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(lines), encoding="utf-8")
    shorter = {scan.plan.max_seq_length.key: limit} if limit < scan.limit else {}
    return scan.rules.overrides(paths, folder.absolute()) | shorter


def _within(rows: list[Sampled], longest: int) -> list[Sampled]:
    """Those that fit, the longest first, or else the shortest one."""
    rows = sorted(rows, key=lambda row: -row.longest)
    return [row for row in rows if row.longest + _MARGIN <= longest] or rows[-1:]


def _rows(scan: SourceScan) -> list[Sampled]:
    rows = scan.sample
    # Rows that we cannot tokenize are the ones most worth giving to the trainer.
    if not scan.is_encoded and scan.reader:
        with contextlib.suppress(Fault, Unchecked):
            first = itertools.islice(scan.reader.rows(), SAMPLED_ROWS)
            raw = [one.row for one in rows] or [row.value for row in first if not row.fault]
            rows = [_guessed(row) for row in raw]
    return [one for one in rows if not _has_bytes(one.row)]


def _guessed(row: Row) -> Sampled:
    """Each guess errs on its safe side."""
    characters = len(repr(row))
    return Sampled(row, tokens=characters // 16, longest=characters // 2)


def _has_bytes(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_bytes, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes)
