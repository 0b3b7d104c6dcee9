"""The parts of a log that are worth reading line by line, found in one fast pass."""

from __future__ import annotations

import functools
import re
from collections import deque
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from gpuready.findings.logs.marks import Mark
from gpuready.findings.signatures import SIGNATURES, Patterns

_BLOCK = 1 << 14
_TAIL_BLOCKS = 32
_BEGINNINGS = (Mark.START, Mark.LAUNCH, Mark.SET_UP, Mark.LOADING)
_LATEST = (*_BEGINNINGS, Mark.EVAL_LOSS, Mark.CHECKPOINT, Mark.SETTING, Mark.TRACEBACK)
# Colours and cursor moves, titles and links, and the NULs that a crash leaves in a file.
_ESCAPES = re.compile(rb"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\n]{0,300}(?:\x07|\x1b\\))")


class Block(NamedTuple):
    number: int
    line: int  # the one that it begins in
    text: bytes


@functools.cache
def _patterns() -> Patterns:
    known = ("|".join(signature.patterns) for signature in SIGNATURES)
    return Patterns([*(mark.value for mark in Mark), *known])


def excerpts(file: BinaryIO, first_line: int = 1) -> list[Block]:
    """The tail, and with its neighbours each block in which some pattern matched for the first
    time, or for the first time since training last went on, or for the last time if it is one of
    `_LATEST`. So their size has a bound."""
    number_of = list(Mark).index
    progress, start = number_of(Mark.LOSS), number_of(Mark.START)
    beginnings, latest_only = ({*map(number_of, marks)} for marks in (_BEGINNINGS, _LATEST))
    tail: deque[Block] = deque(maxlen=_TAIL_BLOCKS)
    first: dict[int, list[Block]] = {}
    recent: dict[int, list[Block]] = {}
    latest: dict[int, list[Block]] = {}
    before: dict[int, list[Block]] = {}  # how the run before the last may have ended
    around: list[Block] = []
    for block in _blocks(file, first_line):
        around.append(block)
        around = [tail[-1], block] if tail else [block]
        tail.append(block)
        found = _patterns().found_in(block.text)
        if not beginnings.isdisjoint(found):
            before = dict(recent)
        if start in found:
            first = {}
        if progress in found or start in found:
            recent = {}
        for number in found:
            first.setdefault(number, around)
            recent.setdefault(number, around)
            if number in latest_only:
                latest[number] = around
    kept = (blocks for found in (first, before, recent, latest) for blocks in found.values())
    return sorted({block for blocks in (tail, *kept) for block in blocks})


def without_escapes(text: bytes) -> bytes:
    return _ESCAPES.sub(b"", text) if b"\x1b" in text else text


def _blocks(file: BinaryIO, line: int) -> Iterator[Block]:
    """They end where lines do, unless a line is longer than a block."""
    number, rest = 0, b""
    while (more := file.read(_BLOCK)) or rest:
        data = rest + more
        end = (data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1 or len(data)) if more else len(data)
        end = len(data) if len(data) - end > _BLOCK else end
        text, rest = data[:end].replace(b"\0", b""), data[end:]
        yield Block(number, line, without_escapes(text))
        number, line = number + 1, line + text.count(b"\n")
