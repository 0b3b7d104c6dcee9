"""Plain text."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from gpuready.base import textfile
from gpuready.data.record import Record, bounded_lines

_PART = 100_000  # characters; a longer file is several documents, so that some can be held out


def read_documents(path: Path) -> Iterator[Record]:
    """The whole file, or a long one in parts that end where paragraphs do."""
    with textfile.open_text(path) as file:
        line, text = 1, ""
        while text := text + file.read(2 * _PART - len(text)):
            breaks = (
                text.rfind(mark, _PART // 2, _PART) + len(mark) for mark in ("\n\n", "\n", " ")
            )
            end = next((at for at in breaks if at > _PART // 2), _PART)
            part, text = (text, "") if len(text) < 2 * _PART else (text[:end], text[end:])
            if part.strip():
                yield Record(line, {"text": part})
            line += part.count("\n")


def read_lines(path: Path) -> Iterator[Record]:
    with textfile.open_text(path) as file:
        for number, line in enumerate(bounded_lines(path, file, "break it into lines"), 1):
            yield Record(number, {"text": line.removesuffix("\n")})
