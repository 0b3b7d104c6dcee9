"""JSON lines, JSON arrays, and objects written one after another over many lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from gpuready.base import textfile
from gpuready.data.record import (
    LENIENT_JSON,
    MAX_RECORD_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    BadFile,
    Record,
    bounded_lines,
    parse_json,
)

_CHUNK = 1 << 20
_LINES_JUDGED = 5
_SPACE = re.compile(r"\s*")
_SPLIT_IT = "put one record on each line, and leave out any that is that large"


def read_json(path: Path, *, strict: bool = False) -> Iterator[Record]:
    """Strictly, it refuses what `datasets` does: a comma before `]`, and some joined files."""
    with textfile.open_text(path) as file:
        by_line = _has_a_record_a_line(file)
    if not by_line:
        return (yield from _stream(path, strict))
    is_stream = None
    with textfile.open_text(path) as file:
        for record in _lines(path, file, strict):
            if strict and record.error and is_stream is None and (is_stream := _is_stream(path)):
                return (yield from (r for r in _stream(path, strict) if r.line >= record.line))
            yield record


def _stream(path: Path, strict: bool) -> Iterator[Record]:
    with textfile.open_text(path) as file:
        yield from _Stream(path, file, strict).records()


def _is_stream(path: Path) -> bool:
    """`datasets` also takes two records on a line, or one over several."""
    try:
        return not any(record.error for record in _stream(path, strict=True))
    except BadFile:
        return False


def _has_a_record_a_line(file: TextIO) -> bool:
    """Judged from the content, since files named .json often hold lines, and the reverse."""
    lines = iter(lambda: file.readline(MAX_RECORD_CHARACTERS), "")
    head = []
    for line in filter(str.strip, lines):
        head.append(line.replace("\ufeff", ""))
        if len(head) == _LINES_JUDGED or len(line) == MAX_RECORD_CHARACTERS:
            break
    if not head:
        return True
    if (first := head[0].strip()).startswith("["):
        # Within one array, no list can begin a line unless a comma or a bracket came before it.
        return len(head) > 1 and head[1].lstrip().startswith("[") and first[-1] not in ",[:"
    # A first line that is merely broken must not be mistaken for the start of a longer object.
    whole = [line for line in head if line.startswith("{") and line.rstrip(", \n").endswith("}")]
    return len(head) == 1 or bool(whole) or head[0].rstrip().endswith("}")


def _lines(path: Path, file: TextIO, strict: bool) -> Iterator[Record]:
    for number, line in enumerate(bounded_lines(path, file, _SPLIT_IT), 1):
        # Joining files leaves a byte-order mark in the middle.
        if strict and line.startswith("\ufeff"):
            yield Record(number, line, "begins with a byte-order mark, as where files were joined")
        elif text := line.strip().lstrip("\ufeff"):
            yield _record(number, text)


def _record(line: int, text: str) -> Record:
    try:
        return Record(line, parse_json(text))
    except ValueError as error:
        return Record(line, text, str(error))


class _Stream:
    """Holds one record at a time, and knows its line, which streaming parsers do not tell."""

    def __init__(self, path: Path, file: TextIO, strict: bool):
        self._path, self._file, self._strict = path, file, strict
        self._text, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[Record]:
        while character := self._peek():
            if character != "[":
                yield self._value()
                continue
            self._advance(self._at + 1)
            while self._peek() != "]":
                yield self._value()
                if self._peek() == ",":
                    self._advance(self._at + 1)
                    if self._strict and self._peek() == "]":
                        raise self._broken(self._line, "a comma comes before ]")
                elif self._peek() != "]":
                    problem = (
                        "expected a comma or ]" if self._peek() else "the array is never closed"
                    )
                    raise self._broken(self._line, problem)
            self._advance(self._at + 1)
            if self._strict and self._peek():
                raise self._broken(self._line, "more follows the end of the array")

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space is not None
            self._advance(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Record:
        while True:
            try:
                end = LENIENT_JSON.raw_decode(self._text, self._at)[1]
                break
            except RecursionError:
                raise BadFile(
                    self._path, self._line, TOO_DEEP, "correct or remove that record"
                ) from None
            except json.JSONDecodeError as error:
                # An error far from the buffer's end is real; any other may only need more text.
                cut_off = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if cut_off and len(self._text) - self._at > MAX_RECORD_CHARACTERS:
                    raise BadFile(self._path, self._line, TOO_LARGE, _SPLIT_IT) from None
                if not cut_off or not self._read_more():
                    line = self._line + self._text.count("\n", self._at, error.pos)
                    raise self._broken(line, error.msg.removesuffix(" at")) from None
        record = _record(self._line, self._text[self._at : end])
        self._advance(end)
        return record

    def _broken(self, line: int, problem: str) -> BadFile:
        fix = "correct it there; if that is its end, the file was cut short"
        return BadFile(self._path, line, f"not valid JSON: {problem}", fix)
