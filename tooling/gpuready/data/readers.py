"""Finding data files, and reading any of them as a stream of records."""

from __future__ import annotations

import glob
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from gpuready.base import textfile
from gpuready.data.formats import Columns
from gpuready.data.read_json import read_json
from gpuready.data.read_table import read_table
from gpuready.data.record import BadFile, Record

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_NOT_DATA = {
    b"PK\x03\x04": ("a zip archive or a spreadsheet", "unpack it, or save the sheet as CSV"),
    b"\xd0\xcf\x11\xe0": ("an old Excel file", "save the sheet as CSV"),
    b"version https://git-lfs": ("a Git LFS pointer", "run `git lfs pull`"),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", "unpack it first"),
    b"<!DOCTYPE": ("a web page", "download the raw file"),
}


def find_files(pattern: str, root: Path) -> list[Path]:
    """A file, the data files beneath a folder, or those that a glob matches."""
    path = root / Path(pattern).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        found = [
            p
            for p in path.rglob("*")
            if not any(x.startswith(".") for x in p.relative_to(path).parts)
        ]
        return sorted(p for p in found if p.is_file() and _suffix(p) in SUFFIXES)
    matches = glob.glob(str(Path(pattern).expanduser()), root_dir=root, recursive=True)
    return sorted({file for match in matches for file in find_files(match, root)})


def read_records(path: Path, columns: Columns | None = None) -> Iterator[Record]:
    """Chooses the reader by the content, and by the name only where that does not tell."""
    try:
        with textfile.open_bytes(path) as file:
            head = file.read(32)
        for magic, (what, fix) in _NOT_DATA.items():
            if head.startswith(magic):
                raise BadFile(path, None, f"this is {what}, not a data file", fix)
        if head.startswith(b"PAR1"):
            yield from _read_parquet(path)
        elif _is_json(path):
            yield from read_json(path)
        else:
            yield from read_table(path, columns or Columns())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadFile(
            path, None, f"the gzip data is damaged ({error})", "copy the file again"
        ) from None
    except UnicodeError as error:
        raise BadFile(
            path, None, f"the text is damaged ({error})", "save it again as UTF-8"
        ) from None


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_json(path: Path) -> bool:
    if _suffix(path) in (".jsonl", ".ndjson", ".json"):
        return True
    with textfile.open_text(path) as file:
        return "".join(file.read(4096).split()).startswith(('{"', "[{"))


def _read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with textfile.open_bytes(path) as file:
            # Parquet is read from its end, which gzip cannot do.
            source = io.BytesIO(file.read()) if isinstance(file, gzip.GzipFile) else file
            batches = pyarrow.parquet.ParquetFile(source).iter_batches(batch_size=1024)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from (Record(number, row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise BadFile(
            path, None, f"the Parquet file is damaged ({error})", "copy it again"
        ) from None
