"""Reading any data file as a stream of records."""

from __future__ import annotations

import contextlib
import gzip
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from gpuready.base import textfile
from gpuready.data.formats import Columns
from gpuready.data.read_json import read_json
from gpuready.data.read_table import has_header, read_raw_table, read_table
from gpuready.data.read_text import read_documents, read_lines
from gpuready.data.record import BadFile, Record

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
TEXT_SUFFIXES = (".txt", ".md")
_PARQUET = b"PAR1"
_COLUMNAR = (_PARQUET, b"ARROW1", b"\xff\xff\xff\xff")
_NOT_DATA = {
    b"PK\x03\x04": ("a zip archive or a spreadsheet", "unpack it, or save the sheet as CSV UTF-8"),
    b"\xd0\xcf\x11\xe0": ("an old Excel file", "save the sheet as CSV UTF-8"),
    b"version https://git-lfs": ("a Git LFS pointer", "run `git lfs pull`"),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", "unpack it first"),
    b"<!DOCTYPE": ("a web page", "download the raw file"),
}


def read_records(path: Path, columns: Columns | None = None) -> Iterator[Record]:
    """Chooses the reader by the content, and by the name only where that does not tell."""
    with _plain_errors(path):
        if _magic(path).startswith(_COLUMNAR):
            from gpuready.data.read_arrow import read_arrow

            yield from read_arrow(path, keep_padding=False)
        elif is_plain_text(path, columns or Columns()):
            yield from read_documents(path)
        elif _is_json(path):
            yield from read_json(path)
        else:
            yield from read_table(path, columns or Columns())


def read_raw_records(path: Path) -> Iterator[Record]:
    """As `datasets` would give them: nothing is renamed or tidied, and text has a row a line."""
    with _plain_errors(path):
        if _magic(path).startswith(_COLUMNAR):
            from gpuready.data.read_arrow import read_arrow

            yield from read_arrow(path, keep_padding=True)
        elif suffix_of(path) in TEXT_SUFFIXES:
            yield from read_lines(path)
        elif _is_json(path):
            yield from _told_apart(read_json(path, strict=True))
        else:
            yield from read_raw_table(path, "\t" if suffix_of(path) == ".tsv" else ",")


def require_utf8(path: Path) -> None:
    """`datasets` takes no other encoding, whatever the byte-order mark says."""
    with _plain_errors(path):
        if not _magic(path).startswith(_COLUMNAR):
            textfile.read_text(path, 0, only_utf8=True)


def _told_apart(records: Iterator[Record]) -> Iterator[Record]:
    """An array on one line, as `json.dump` writes it, has its rows numbered as Parquet's are."""
    for number, record in enumerate(records, 1):
        yield record._replace(line=number) if record.line == 1 else record


def count_records(path: Path, read: Callable[[Path], Iterator[Record]]) -> int:
    with _plain_errors(path):
        if _magic(path).startswith(_PARQUET):
            from gpuready.data.read_arrow import count_parquet

            return count_parquet(path)
    return sum(1 for _ in read(path))


def is_plain_text(path: Path, columns: Columns) -> bool:
    """Excel and others also save tables and JSON as .txt."""
    if suffix_of(path) != ".txt":
        return suffix_of(path) in TEXT_SUFFIXES
    with _plain_errors(path):
        return not (_is_json(path) or columns.maps_chats or has_header(path, columns))


def suffix_of(path: Path | str) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def _plain_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadFile(
            path, None, f"the gzip data is damaged ({error})", "copy the file again"
        ) from None
    except textfile.NotText as error:
        raise BadFile(path, error.line, error.reason, error.remedy) from None


def _magic(path: Path) -> bytes:
    with textfile.open_bytes(path) as file:
        head = file.read(32)
    for magic, (what, fix) in _NOT_DATA.items():
        if head.startswith(magic):
            raise BadFile(path, None, f"this is {what}, not a data file", fix)
    return head


def _is_json(path: Path) -> bool:
    if suffix_of(path) in (".jsonl", ".ndjson", ".json"):
        return True
    return "".join(textfile.read_text(path, 4096).split()).startswith(('{"', "[{"))
