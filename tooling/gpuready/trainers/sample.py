"""A few real rows of each dataset, in files of their own, for a rehearsal."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuready.data.record import Row
from gpuready.data.rows.counts import joined
from gpuready.data.rows.faults import Fault, Unchecked
from gpuready.data.rows.sources import DataSource
from gpuready.data.scan import DataScan, SourceScan
from gpuready.trainers.config_rows import ConfigRows

_SAMPLED_ROWS = 64
_MARGIN = 32  # tokens, in case the trainer's template is longer than the one that we counted with


class Sampled(NamedTuple):
    row: Row
    tokens: int
    longest: int  # of its sequences


def write_sample(
    scan: DataScan, rules: ConfigRows, folder: Path, sequences: int, longest: int
) -> dict[str, Any] | None:
    """Real rows for that many sequences, and the keys that make the trainer read only them.

    The length limit is lowered to `longest`, or as near to that as the rows allow. None if no
    dataset has rows that can be written as JSON.
    """
    found = {one.source: _rows(one) for one in scan.training}
    samples = {source: _within(rows, longest) for source, rows in found.items() if rows}
    if not samples:
        return None
    limit = min(scan.limit, max(longest, *(rows[0].longest + _MARGIN for rows in samples.values())))
    packs = rules.packed(joined([]), limit) is not None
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
    shorter = {scan.length.key: limit} if limit < scan.limit else {}
    return rules.overrides(paths, folder.absolute()) | shorter


def _within(rows: list[Sampled], longest: int) -> list[Sampled]:
    """Those that fit, the longest first, or else the shortest one."""
    rows = sorted(rows, key=lambda row: -row.longest)
    return [row for row in rows if row.longest + _MARGIN <= longest] or rows[-1:]


def _rows(scan: SourceScan) -> list[Sampled]:
    """The first that are kept, and the longest."""
    kept = scan.measured.examples[scan.measured.examples["kept"]]
    if len(kept):
        chosen = {*np.unique(kept["row"])[:_SAMPLED_ROWS], kept["row"][kept["longest"].argmax()]}
    else:  # rows that we cannot tokenize are the ones most worth giving to the trainer
        chosen = set(range(0 if scan.is_encoded else _SAMPLED_ROWS))
    rows = []
    with contextlib.suppress(Fault, Unchecked):
        every = scan.reader.rows() if scan.reader and chosen else ()
        for number, row in enumerate(itertools.islice(every, max(chosen, default=0) + 1)):
            if number in chosen and not row.fault and not _has_bytes(row.value):
                own = kept[kept["row"] == number]
                sizes = (int(own["tokens"].sum()), int(own["longest"].max(initial=0)))
                rows.append(Sampled(row.value, *sizes) if scan.is_encoded else _guessed(row.value))
    return rows


def _guessed(row: Row) -> Sampled:
    """Each guess errs on its safe side."""
    characters = len(repr(row))
    return Sampled(row, tokens=characters // 16, longest=characters // 2)


def _has_bytes(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_bytes, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes)
