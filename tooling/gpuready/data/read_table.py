"""CSV and TSV. Every cell stays the text that was typed."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpuready.base import textfile
from gpuready.data.formats import Columns, field_name
from gpuready.data.record import MAX_RECORD_CHARACTERS, TOO_LARGE, BadFile, Record

_DELIMITERS = ",\t;|"
_LINES_SEARCHED_FOR_HEADER = 30


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # written as `a, b`


def read_table(path: Path, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    header = _find_header(path, columns)
    if header is None:
        return
    # Most programs write TSV with no quoting at all, so there a stray quote is just text.
    quoted = header.delimiter != "\t" or _quotes_are_balanced(path, header)
    for line, cells in _rows(path, header, quoted):
        if any(cell.strip() for cell in cells):
            yield _record(line, cells, header)


def _record(line: int, cells: list[str], header: _Header) -> Record:
    text = header.delimiter.join(cells)
    if problem := textfile.undecoded(text):
        return Record(line, text, problem)
    if any(cell.strip() for cell in cells[len(header.names) :]):
        counts = f"has {len(cells)} cells, and the header {len(header.names)}"
        return Record(line, text, f"{counts}: a cell that holds {header.delimiter!r} needs quotes")
    if [field_name(cell) for cell in cells[: len(header.names)]] == header.names:
        return Record(line, text, "repeats the header")
    return Record(
        line, {name: cell for name, cell in zip(header.names, cells, strict=False) if name}
    )


def _find_header(path: Path, columns: Columns) -> _Header | None:
    """The first line that names columns we can use, which also settles the delimiter."""
    with textfile.open_text(path) as file:
        head = list(
            itertools.islice(_bounded_lines(path, file.readline), _LINES_SEARCHED_FOR_HEADER)
        )
    candidates = [
        _Header(number, [field_name(cell) for cell in cells], delimiter, f"{delimiter} " in line)
        for number, line in enumerate(head, 1)
        if line.strip()
        for delimiter in _DELIMITERS
        for cells in csv.reader(
            [line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True
        )
    ]
    if not candidates:
        return None
    header = next((header for header in candidates if columns.recognises(header.names)), None)
    if header is None:
        likeliest = max(
            candidates[: len(_DELIMITERS) * 3], key=lambda c: (len(c.names) > 1, -c.line)
        )
        raise BadFile(path, likeliest.line, *columns.complaint(likeliest.names))
    if twice := [name for name in columns.used(header.names) if header.names.count(name) > 1]:
        raise BadFile(path, header.line, f"two columns are named {twice[0]}", "rename one of them")
    return header


def _quotes_are_balanced(path: Path, header: _Header) -> bool:
    try:
        for _ in _rows(path, header, quoted=True):
            pass
    except BadFile:
        return False
    return True


def _rows(path: Path, header: _Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    with textfile.open_text(path) as file:
        reader = csv.reader(
            itertools.islice(_bounded_lines(path, file.readline), header.line, None),
            delimiter=header.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=header.spaced,
            strict=True,  # or an unclosed quote would swallow the rows after it
        )
        line = header.line + 1
        try:
            for cells in reader:
                yield line, cells
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            fix = 'close the quote that opens there, and write a quote inside a cell as ""'
            raise BadFile(path, line, f"the quoting is broken ({error})", fix) from None


def _bounded_lines(path: Path, readline: Callable[[int], str]) -> Iterable[str]:
    for number, line in enumerate(iter(lambda: readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise BadFile(path, number, TOO_LARGE, "check that this is a text table")
        yield line
