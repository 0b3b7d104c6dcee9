"""Parquet and Arrow files."""

from __future__ import annotations

import contextlib
import gzip
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from gpuready.base import textfile
from gpuready.data.record import BadFile, Record, parse_json

_BATCH_ROWS = 256
_Decode = Callable[[Any], Any]


def read_arrow(path: Path, *, keep_padding: bool) -> Iterator[Record]:
    """Objects in one column share all their keys, so each is padded with nulls for the others'."""
    with _opened(path) as file:
        number = 0
        for batch in _batches(file):
            decoders = {
                field.name: decode
                for field in batch.schema
                if (decode := _decoder(field, keep_padding))
            }
            for row in batch.to_pylist():
                number += 1
                try:
                    row |= {name: decode(row[name]) for name, decode in decoders.items()}
                except ValueError as error:
                    yield Record(number, str(row), f"a JSON column is {error}")
                else:
                    yield Record(number, row)


def count_parquet(path: Path) -> int:
    with _opened(path) as file:
        return int(pyarrow.parquet.ParquetFile(file).metadata.num_rows)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(textfile.open_bytes(path))
        if isinstance(file, gzip.GzipFile):  # Parquet is read from its end, which gzip cannot do
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, unpacked)
            unpacked.seek(0)
            file = unpacked
        try:
            yield file
        except (pyarrow.ArrowException, OSError) as error:
            kind = "Arrow" if ".arrow" in path.suffixes else "Parquet"
            problem = f"the {kind} file is damaged ({error})"
            raise BadFile(path, None, problem, "copy it again") from None


def _batches(file: IO[bytes]) -> Iterator[Any]:
    magic = file.read(4)
    file.seek(0)
    if magic == b"PAR1":
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from table.iter_batches(batch_size=_BATCH_ROWS)
    elif magic == b"ARRO":
        reader = pyarrow.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pyarrow.ipc.open_stream(file)


def _decoder(field: Any, keep_padding: bool) -> _Decode | None:
    """From what pyarrow gives for a value of this field to what was stored; None if they agree."""
    kind, types = field.type, pyarrow.types
    # Before release 19, pyarrow leaves an extension that it does not know in the metadata.
    extension = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    if getattr(kind, "extension_name", extension) == "arrow.json":
        return _unless_null(parse_json)
    if types.is_map(kind):
        item = _decoder(kind.item_field, keep_padding) or _same
        return _unless_null(lambda pairs: {key: item(value) for key, value in pairs})
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        each = _decoder(kind.value_field, keep_padding)
        return each and _unless_null(lambda values: list(map(each, values)))
    if types.is_struct(kind):
        members = {member.name: _decoder(member, keep_padding) or _same for member in kind}
        return _unless_null(
            lambda values: {
                key: members[key](value)
                for key, value in values.items()
                if keep_padding or value is not None
            }
        )
    return None


def _same(value: Any) -> Any:
    return value


def _unless_null(decode: _Decode) -> _Decode:
    return lambda value: None if value is None else decode(value)
