"""A CSV file's cells with the types that pandas, and so `datasets`, gives them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from gpuready.data.record import Record

_FIRST_CHUNK = 10_000  # rows, which decide each column's type
_NULLS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "NaN", "nan"}
_TYPES: dict[re.Pattern[str], Callable[[str], Any]] = {
    re.compile(r"\s*[-+]?\d{1,18}\s*", re.ASCII): int,
    re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", re.ASCII): float,
    re.compile("true|false", re.IGNORECASE): lambda cell: cell.lower() == "true",
}


def typed(records: Iterator[Record]) -> Iterator[Record]:
    head = list(itertools.islice(records, _FIRST_CHUNK))
    rows = [record.value for record in head if not record.error]
    patterns = {}
    for name in rows[0] if rows else ():
        cells = [cell for row in rows if (cell := row[name]) and cell not in _NULLS]
        patterns[name] = next((p for p in _TYPES if cells and all(map(p.fullmatch, cells))), None)
    for record in itertools.chain(head, records):
        if not record.error:
            row = {name: _value(cell, patterns.get(name)) for name, cell in record.value.items()}
            record = Record(record.line, row)
        yield record


def _value(cell: str | None, pattern: re.Pattern[str] | None) -> Any:
    if cell is None or cell in _NULLS:
        return None
    return _TYPES[pattern](cell) if pattern and pattern.fullmatch(cell) else cell
