"""A few numbers for each example, which is all that splitting and packing need."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[Any]
# `tokens` and `longest` are after cutting. `listed` is false for an example that is gone before
# the trainer shuffles, and `kept` for one that is gone at any time. `row` counts from 0.
COUNTS = np.dtype(
    [("listed", "?"), ("kept", "?"), *((n, "i4") for n in ("tokens", "trained", "longest", "row"))]
)


def joined(parts: Sequence[Counts]) -> Counts:
    return np.concatenate([np.empty(0, COUNTS), *parts])


def repeated(examples: Counts, count: int) -> Counts:
    """That many, going round again if there are too few."""
    return examples[np.arange(count) % len(examples)] if len(examples) else examples


def shuffled(examples: Counts, seed: int) -> Counts:
    """In the order that `datasets` gives for this seed."""
    return examples[np.random.default_rng(seed).permutation(len(examples))]


def in_batches(examples: Counts, size: int) -> list[list[int]]:
    """The kept lengths in each batch of `Dataset.map`, which packing does not cross."""
    batches = (examples[start : start + size] for start in range(0, len(examples), size))
    return [batch["longest"][batch["kept"]].tolist() for batch in batches]


def best_fit(lengths: Sequence[int], capacity: int) -> list[int]:
    """How full each sequence is when the longest rows are placed first."""
    room: list[int] = []
    for length in sorted(lengths, reverse=True):
        index = bisect.bisect_left(room, length)
        bisect.insort(room, (room.pop(index) if index < len(room) else capacity) - length)
    return [capacity - left for left in room]


def blocks(tokens: int, size: int) -> list[int]:
    return [size] * (tokens // size) + [tokens % size] * bool(tokens % size)


def shards(examples: Counts, workers: int) -> list[Counts]:
    """As `Dataset.map` shares rows among its processes."""
    return np.array_split(examples, max(min(workers, len(examples)), 1))


def held_out(size: float, rows: int) -> int:
    """As `train_test_split` reads a size: a number of rows, or below 1 a share of them."""
    return min(int(size) if size > 1 else math.ceil(size * rows), rows)
