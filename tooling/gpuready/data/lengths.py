"""How long the rows are, in tokens."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping

_BINS, _BAR = 6, 30


class Lengths:
    def __init__(self, counts: Iterable[Mapping[int, int]]):
        self._counts = sorted(sum(map(Counter, counts), Counter()).items())
        self.rows = sum(count for _, count in self._counts)

    def percentile(self, share: float) -> int:
        """The shortest length that at least this share of the rows fit in."""
        totals = itertools.accumulate(count for _, count in self._counts)
        return next(
            n
            for (n, _), total in zip(self._counts, totals, strict=True)
            if total >= share * self.rows
        )

    def describe(self) -> str:
        points = {"median": 0.5, "90%": 0.9, "99%": 0.99, "longest": 1}
        return ", ".join(f"{name} {self.percentile(share):,}" for name, share in points.items())

    def histogram(self) -> list[str]:
        """Even bins up to the 99th percentile, so that one huge row cannot flatten the rest."""
        low, longest = self._counts[0][0], self._counts[-1][0]
        width = math.ceil((self.percentile(0.99) - low + 1) / _BINS)
        bins: Counter[int] = Counter()
        for length, count in self._counts:
            bins[min((length - low) // width, _BINS)] += count
        lines = []
        for number in range(max(bins) + 1):
            first = low + number * width
            last = longest if number == max(bins) else first + width - 1
            bar = "#" * math.ceil(_BAR * bins[number] / max(bins.values()))
            lines.append(f"{first:>7,} to {last:<7,} {bar:<{_BAR}} {bins[number]:,}")
        return lines
