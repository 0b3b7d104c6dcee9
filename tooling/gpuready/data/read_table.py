"""CSV and TSV. Every cell stays the text that was typed."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gpuready.base import textfile
from gpuready.data.formats import Columns, field_name
from gpuready.data.record import (
    MAX_RECORD_CHARACTERS,
    BadFile,
    Record,
    Row,
    UnknownColumns,
    bounded_lines,
)

_DELIMITERS = ",\t;|"
_LINES_SEARCHED_FOR_HEADER = 30
_KEPT_SPACE = "\ud800"  # no decoded text holds a lone high surrogate


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    delimiter: str
    padding: int = 0  # spaces after each delimiter: 1 in `a, b`, and more in aligned columns


class _Cells(NamedTuple):
    line: int
    cells: list[str]
    lines: list[str]  # as they are in the file


def read_table(path: Path, columns: Columns) -> Iterator[Record]:
    if (header := _find_header(path, columns)) is None:
        return
    quoted = header.delimiter != "\t" or _is_quoted(path, header)
    for line, cells, _ in _rows(path, header, quoted):
        if [field_name(cell[:200]) for cell in cells[: len(header.names)]] == header.names:
            yield Record(line, header.delimiter.join(cells), "repeats the header")
        elif any(cell.strip() for cell in cells):
            yield _record(line, cells, header)


def read_raw_table(path: Path, delimiter: str) -> Iterator[Record]:
    """As pandas reads it: the first line is the header, and an empty cell is null."""
    every = _rows(path, _Header(0, [], delimiter), quoted=True, strict=False)
    rows = (row for row in every if delimiter in row.lines[0] or row.lines[0].strip())
    head = list(itertools.islice(rows, 2))
    if len(head) < 2:
        return
    names = [name or f"Unnamed: {number}" for number, name in enumerate(head[0].cells)]
    # pandas takes what the first row has too many of as an index, which R writes as numbers.
    line, cells, _ = head[1]
    if (index := max(len(cells) - len(names), 0)) and not (cells[0].isdigit() and cells[-1]):
        reason = f"the first row {_too_wide(cells, names)}, so `datasets` shifts every column left"
        fix = f"take the last {delimiter!r} off each row, or quote each cell that holds one"
        raise BadFile(path, line, reason, fix)
    for line, cells, _ in itertools.chain(head[1:], rows):
        if len(cells) > index + len(names):
            reason = f"{_too_wide(cells, names)}: remove a {delimiter!r}, or put its cell in quotes"
            yield Record(line, delimiter.join(cells), reason)
            continue
        row: Row = {}
        for name, cell in itertools.zip_longest(names, cells[index:]):
            row[f"{name}.1" if name in row else name] = cell or None
        yield Record(line, row)


def _too_wide(cells: list[str], names: list[str]) -> str:
    return f"has {len(cells)} cells, and the header {len(names)}"


def has_header(path: Path, columns: Columns) -> bool:
    """Whether a file whose name does not say so is a table, rather than prose."""
    head = [line for line in _head(path) if line.strip()]
    tabs = {line.strip(" \n").count("\t") for line in head}
    if len(head) > 1 and len(tabs) == 1 and tabs != {0} and not head[0].startswith("\t"):
        return True
    # Prose, too, may have the word `text` between two commas.
    return any(len(c.names) > 1 and columns.holds_chats(c.names) for c in _candidates(path))


def _record(line: int, cells: list[str], header: _Header) -> Record:
    text = header.delimiter.join(cells)
    if any(cell.strip() for cell in cells[len(header.names) :]):
        counts = _too_wide(cells, header.names)
        return Record(line, text, f"{counts}: a cell that holds {header.delimiter!r} needs quotes")
    return Record(
        line, {name: cell for name, cell in zip(header.names, cells, strict=False) if name}
    )


def _head(path: Path) -> list[str]:
    with textfile.open_text(path) as file:
        return [file.readline(100_000) for _ in range(_LINES_SEARCHED_FOR_HEADER)]


def _candidates(path: Path) -> list[_Header]:
    # With one column, only the name tells the delimiter.
    delimiters = sorted(_DELIMITERS, key=lambda d: d != "\t" or ".tsv" not in path.name.lower())
    return [
        _Header(number, [field_name(cell) for cell in cells], delimiter, _padding(line, delimiter))
        for number, line in enumerate(_head(path), 1)
        if line.strip()
        for delimiter in delimiters
        for cells in csv.reader(
            [line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True
        )
    ]


def _padding(header: str, delimiter: str) -> int:
    names = re.sub('"[^"]*"', "x", header).split(delimiter)[1:]
    spaces = [len(name) - len(name.lstrip(" ")) for name in names if name.strip()]
    return max(spaces) if spaces and all(spaces) else 0


def _find_header(path: Path, columns: Columns) -> _Header | None:
    """The first line that names columns we can use, which also settles the delimiter."""
    if not (candidates := _candidates(path)):
        return None
    # A cell may hold the word `text`, so the header of documents must be the first of its width.
    widths = [(header.delimiter, len(header.names)) for header in candidates]
    usable = [header for header in candidates if columns.holds_chats(header.names)] or [
        header
        for number, header in enumerate(candidates)
        if columns.used(header.names) and widths.index(widths[number]) == number
    ]
    if not usable:
        likeliest = max(
            candidates[: len(_DELIMITERS) * 3], key=lambda c: (len(c.names) > 1, -c.line)
        )
        reason, fix = columns.complaint(likeliest.names)
        raise UnknownColumns(path, likeliest.line, reason, fix, likeliest.names)
    # A title may be one word that names a column.
    header = next((header for header in usable if len(header.names) > 1), usable[0])
    if twice := [name for name in columns.used(header.names) if header.names.count(name) > 1]:
        raise BadFile(path, header.line, f"two columns are named {twice[0]}", "rename one of them")
    return header


def _is_quoted(path: Path, header: _Header) -> bool:
    """Most programs write TSV with no quoting at all, so there a quote may be just text.

    Two such quotes can pair up by chance, but then each line between them is a whole row.
    """
    merged = wrapped = 0
    try:
        for row in _rows(path, header, quoted=True):
            if len(row.lines) > 1:
                lines = (line.split("\t") for line in row.lines if line.strip())
                whole = all(1 < len(cells) == len(header.names) and cells[0] for cells in lines)
                merged, wrapped = merged + whole, wrapped + (not whole)
    except BadFile:
        return False
    return merged <= wrapped


def _rows(path: Path, header: _Header, quoted: bool, *, strict: bool = True) -> Iterator[_Cells]:
    """Unless it is strict, text may follow a closing quote."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    # After `a, b`, one space is padding and any more are the cell's own indentation.
    indented = re.compile(rf'(?<={re.escape(header.delimiter)} ) (?! *")')
    taken: list[str] = []

    def lines() -> Iterator[str]:
        with textfile.open_text(path) as file:
            every = bounded_lines(path, file, "check that this is a text table")
            for text in itertools.islice(every, header.line, None):
                taken.append(text)
                yield indented.sub(_KEPT_SPACE, text) if header.padding == 1 else text
        if taken:  # an unclosed quote has swallowed the rows after it
            raise csv.Error("unexpected end of data")

    reader = csv.reader(
        lines(),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=bool(header.padding),
        strict=strict,
    )
    line = header.line + 1
    try:
        for cells in reader:
            yield _Cells(line, [cell.replace(_KEPT_SPACE, " ") for cell in cells], taken[:])
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        fix = 'close the quote that opens there, and write a quote inside a cell as ""'
        raise BadFile(path, line, f"the quoting is broken ({error})", fix) from None
