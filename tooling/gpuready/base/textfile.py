"""Opening text files the way people save them: gzipped or not, in UTF-8, UTF-16 or UTF-32."""

from __future__ import annotations

import codecs
import gzip
import io
import re
from pathlib import Path
from typing import IO, TextIO, cast

_GZIP_MAGIC = b"\x1f\x8b"
# UTF-32 first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        gzipped = file.read(2) == _GZIP_MAGIC
    return cast("IO[bytes]", gzip.open(path)) if gzipped else path.open("rb")


def open_text(path: Path) -> TextIO:
    """Every line end reads as a newline. Bytes that are not UTF-8 are kept for `undecoded`."""
    with open_bytes(path) as file:
        encoding = _encoding(file.read(256))
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape")


def undecoded(text: str) -> str | None:
    """What is wrong, if the text holds a byte that was not UTF-8."""
    if text.isascii() or not (match := _UNDECODED.search(text)):
        return None
    return f"byte 0x{ord(match[0]) - 0xDC00:02x} is not UTF-8, so the encoding is unknown"


def _encoding(head: bytes) -> str:
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    # Without a mark, UTF-16 shows as a zero beside each Latin letter.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4 and min(even, odd) < len(head) // 16 + 1:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"
