"""The one place where a file's bytes become text. The file may be gzipped."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO, cast

from gpuready.base.commands import short_path
from gpuready.base.errors import UserError

_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARKS = {
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


class NotText(UserError):
    def __init__(self, path: Path, line: int, reason: str):
        self.line, self.reason, self.remedy = line, reason, "save the file as UTF-8"
        super().__init__(f"{short_path(path)}:{line}: {reason}", self.remedy)


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        gzipped = file.read(2) == _GZIP_MAGIC
    return cast("IO[bytes]", gzip.open(path)) if gzipped else path.open("rb")


@contextlib.contextmanager
def open_text(path: Path, *, only_utf8: bool = False) -> Iterator[TextIO]:
    """UTF-8, unless a byte-order mark says otherwise. `only_utf8` reads as trainers do."""
    with open_bytes(path) as raw:
        head = raw.read(4)
        marked = next((e for e, marks in _BYTE_ORDER_MARKS.items() if head.startswith(marks)), None)
        if marked and only_utf8:
            raise NotText(path, 1, f"the file is in {marked}, and the trainer reads only UTF-8")
        raw.seek(0)
        file = io.TextIOWrapper(raw, "utf-8" if only_utf8 else marked or "utf-8-sig")
        try:
            yield file
        except UnicodeDecodeError as error:
            reason = f"byte {error.object[error.start]:#04x} is not {marked or 'UTF-8'} text"
            raise NotText(path, _line_of(raw, error), reason) from None


def read_text(path: Path, most: int = -1, *, only_utf8: bool = False) -> str:
    with open_text(path, only_utf8=only_utf8) as file:
        return file.read(most)


def _line_of(raw: IO[bytes], error: UnicodeDecodeError) -> int:
    offset = raw.tell() - len(error.object) + error.start
    raw.seek(0)
    return next(n for n, end in enumerate(itertools.accumulate(map(len, raw)), 1) if end > offset)
