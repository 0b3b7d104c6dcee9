"""A few real rows of each dataset, in files of their own, for a rehearsal."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from pathlib import Path
from typing import Any

from gpuready.run.rows.counts import joined
from gpuready.run.rows.faults import Fault, Unchecked
from gpuready.run.rows.scan import RowScan, Sampled, SourceScan
from gpuready.run.rows.sources import DataSource


def write_sample(scan: RowScan, folder: Path, sequences: int) -> dict[str, Any] | None:
    """None if no dataset has rows that can be written as JSON."""
    samples = {s.source: rows for s in scan.scans if not s.source.is_eval and (rows := _rows(s))}
    packs = scan.rules.packed(joined([]), scan.limit) is not None
    paths: dict[DataSource, Path] = {}
    for source, rows in samples.items():
        share = math.ceil(sequences / len(samples))
        # Packing may drop a last sequence that is not full.
        needed = (share + 1) * scan.limit if packs else share
        lines = []
        with contextlib.suppress(UnicodeError):
            for row, tokens in itertools.cycle(rows):
                lines.append(json.dumps(row, default=_as_text) + "\n")
                if (needed := needed - (max(tokens, 1) if packs else 1)) <= 0:
                    break
            path = paths[source] = folder.absolute() / f"rows-{len(paths)}" / "train.jsonl"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(lines), encoding="utf-8")
    return scan.rules.overrides(paths, folder.absolute()) if paths else None


def _rows(scan: SourceScan) -> list[Sampled]:
    if any(tokens for _, tokens in scan.sample) or not scan.reader:
        return scan.sample
    # Rows that we cannot tokenize are the ones most worth giving to the trainer.
    with contextlib.suppress(Fault, Unchecked):
        rows = [row for row, _ in scan.sample] or [
            row.value for row in itertools.islice(scan.reader.rows(), 64) if not row.fault
        ]
        return [Sampled(row, len(repr(row)) // 16) for row in rows]
    return []


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        raise UnicodeError("an image or a sound")
    return str(value)
