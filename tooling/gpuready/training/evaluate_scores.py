"""Judging answers, and saying how much a difference on a few rows is worth."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpuready.report.evaluation import Interval, Measure, Score

FEWEST_ROWS = 6  # with fewer, even a gain on every row is chance more than once in 20 times
_CHANCE, _Z = 0.05, 1.96
_RESAMPLES = 2000
_END_OF_REASONING = re.compile(r"</think>|<\|channel\|>final<\|message\|>")


def final_answer(text: str) -> str:
    """Without the reasoning before it."""
    return _END_OF_REASONING.split(text)[-1].strip()


def as_json(text: str) -> str | None:
    """An object or a list, in one spelling. A bare number or word is taken for text."""
    try:
        value = msgspec.json.decode(text)
        return json.dumps(value, sort_keys=True) if isinstance(value, dict | list) else None
    except (ValueError, RecursionError):
        return None


def matches(answer: str, reference: str) -> bool:
    return (as_json(answer) or answer) == (as_json(reference) or reference)


def compare_rates(name: str, base: Sequence[bool], tuned: Sequence[bool]) -> Measure:
    gained = sum(after > before for before, after in zip(base, tuned, strict=True))
    lost = sum(after < before for before, after in zip(base, tuned, strict=True))
    scores = [
        Score(sum(passed) / len(passed), _wilson(sum(passed), len(passed)), sum(passed))
        for passed in (base, tuned)
    ]
    return Measure(name, len(base), scores[0], scores[1], gained, lost, _sign_test(gained, lost))


def compare_losses(base: Sequence[float], tuned: Sequence[float], tokens: Sequence[int]) -> Measure:
    """Each row's loss is a sum over its tokens. Rows are resampled whole, and in pairs."""
    before, after, counts = np.array(base), np.array(tuned), np.array(tokens)
    change = after - before
    moved = np.abs(change) > 1e-6 * counts  # less is rounding
    gained, lost = int((moved & (change < 0)).sum()), int((moved & (change > 0)).sum())
    scores = [
        Score(float(sums.sum() / counts.sum()), _bootstrap(sums, counts))
        for sums in (before, after, change)
    ]
    low, high = scores[2].interval or (0, 0)
    by_size = "better" if high < 0 else "worse" if low > 0 else "unclear"
    # A bootstrap of a few rows is too sure of itself, so the rows' own vote must agree.
    verdict = by_size if by_size == _sign_test(gained, lost) else "unclear"
    return Measure("loss", len(counts), scores[0], scores[1], gained, lost, verdict, scores[2])


def _wilson(count: int, total: int) -> Interval:
    middle, scale = count + _Z**2 / 2, total + _Z**2
    spread = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    return max((middle - spread) / scale, 0), min((middle + spread) / scale, 1)


def _sign_test(gained: int, lost: int) -> str:
    """Exact and two-sided, on the rows that changed. For rates this is McNemar's test."""
    changed, ways, tail = gained + lost, 1, 0
    for fewer in range(min(gained, lost) + 1):
        tail += ways
        ways = ways * (changed - fewer) // (fewer + 1)
    if 2 * tail / 2**changed > _CHANCE:
        return "unclear"
    return "better" if gained > lost else "worse"


def _bootstrap(sums: NDArray[np.float64], counts: NDArray[np.int64]) -> Interval | None:
    if len(sums) < FEWEST_ROWS:
        return None
    chance = np.random.default_rng(0)
    draws = (chance.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    means = [sums[rows].sum() / counts[rows].sum() for rows in draws]
    low, high = np.quantile(means, [_CHANCE / 2, 1 - _CHANCE / 2])
    return float(low), float(high)
