"""Whether one program is slower than another, on a machine whose own speed drifts.

The two run in pairs, in alternating order, and only the ratio within a pair counts. The interval
for the median ratio comes from the sign test, which assumes nothing about the noise.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

MARGIN = 1.05  # smaller changes come from as little as where the linker puts a loop
_RISK = 0.001  # that the true ratio lies beyond one given end of the interval
_PAIRS_BETWEEN_LOOKS, _MOST_PAIRS = 12, 120

Timer = Callable[[], Mapping[str, float]]  # runs a program once: seconds by what was timed
Answer = Literal["faster", "same", "slower", "inconclusive"]


@dataclass(frozen=True)
class Change:
    """New time over old time: the median, and an interval for it."""

    ratio: float
    low: float
    high: float

    @property
    def answer(self) -> Answer:
        if self.low > MARGIN:
            return "slower"
        if self.high < 1 / MARGIN:
            return "faster"
        return "same" if self.low >= 1 / MARGIN and self.high <= MARGIN else "inconclusive"

    def __str__(self) -> str:
        return f"{self.answer}, {self.ratio:.2f} times the time ({self.low:.2f} to {self.high:.2f})"


def estimate(ratios: Sequence[float]) -> Change:
    """With fewer than ten ratios the interval is unbounded."""
    count, dropped, chance = len(ratios), 0, 0.0
    while (chance := chance + math.comb(count, dropped) / 2**count) <= _RISK:
        dropped += 1
    ends = [0, *sorted(ratios), math.inf]
    return Change(statistics.median(ratios), ends[dropped], ends[-1 - dropped])


def race(old: Timer, new: Timer, seconds: float) -> dict[str, Change]:
    """Run rounds of pairs until the answer is clear, or `seconds` have passed."""
    pairs: list[list[Mapping[str, float]]] = []
    deadline = time.monotonic() + seconds
    while True:
        for _ in range(_PAIRS_BETWEEN_LOOKS):
            order = -1 if len(pairs) % 2 else 1
            pairs.append([timer() for timer in (old, new)[::order]][::order])
        changes = {
            name: estimate([after[name] / before[name] for before, after in pairs])
            for name in pairs[0][0]
        }
        answers = {change.answer for change in changes.values()}
        spent = len(pairs) >= _MOST_PAIRS or time.monotonic() > deadline
        if spent or "slower" in answers or "inconclusive" not in answers:
            return changes
