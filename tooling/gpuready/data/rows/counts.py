"""A few numbers for each example, and estimates of holding out and packing from them."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[Any]
# `tokens` and `longest` are after cutting, and `row` counts from 0.
COUNTS = np.dtype([("kept", "?"), *((n, "i4") for n in ("tokens", "trained", "longest", "row"))])
_PACKED_TOGETHER = 1000  # examples


def joined(parts: Iterable[Counts]) -> Counts:
    return np.concatenate([np.empty(0, COUNTS), *parts])


def hold_out(examples: Counts, size: float) -> tuple[Counts, Counts]:
    """Those left and those held, evenly spread. A size is a number, or up to 1 a share."""
    rows = len(examples)
    count = min(int(size) if size > 1 else math.ceil(size * rows), rows)
    held = np.linspace(0, rows, count, endpoint=False, dtype=int)
    return np.delete(examples, held), examples[held]


def packed(lengths: list[int], limit: int) -> Iterator[int]:
    """How full each sequence is, when each example goes where it fits best, the longest first."""
    for start in range(0, len(lengths), _PACKED_TOGETHER):
        room: list[int] = []
        for length in sorted(lengths[start : start + _PACKED_TOGETHER], reverse=True):
            index = bisect.bisect_left(room, length)
            bisect.insort(room, (room.pop(index) if index < len(room) else limit) - length)
        yield from (limit - left for left in room)
