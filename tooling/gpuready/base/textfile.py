"""Opening text files the way people save them: gzipped or not, in UTF-8, UTF-16 or UTF-32."""

from __future__ import annotations

import gzip
import io
import json
import re
from pathlib import Path
from typing import IO, TextIO, cast

_GZIP_MAGIC = b"\x1f\x8b"
_UNDECODED = re.compile("[\udc80-\udcff]")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        gzipped = file.read(2) == _GZIP_MAGIC
    return cast("IO[bytes]", gzip.open(path)) if gzipped else path.open("rb")


def open_text(path: Path) -> TextIO:
    """Every line end reads as a newline. Bytes that are not UTF-8 are kept for `undecoded`."""
    with open_bytes(path) as file:
        # UTF-8, 16 or 32, from a byte-order mark or from the zeros beside a first Latin letter.
        encoding = json.detect_encoding(file.read(4))
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape")


def undecoded(text: str) -> str | None:
    """What is wrong, if the text holds a byte that was not UTF-8."""
    if text.isascii() or not (match := _UNDECODED.search(text)):
        return None
    return f"byte 0x{ord(match[0]) - 0xDC00:02x} is not UTF-8, so the encoding is unknown"
