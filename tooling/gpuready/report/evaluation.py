"""What `evaluate` found, as a value, as text and as JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gpuready.base.commands import short_path
from gpuready.base.console import WIDTH, plural, wrap
from gpuready.report.terminal import table

Interval = tuple[float, float]  # at 95%

TITLES = {
    "loss": "loss",
    "exact_match": "exact match",
    "valid_json": "valid JSON",
    "stops": "stops",
    "guard_agreement": "guard agrees",
}
HEADERS = ("measure", "base", "tuned", "rows +/-", "verdict")
LEGEND = "In brackets are 95% intervals. +/- counts the rows that got better and worse."


@dataclass(frozen=True)
class Score:
    value: float
    interval: Interval | None
    count: int | None = None  # of the rows that passed, for a rate


@dataclass(frozen=True)
class Measure:
    name: str
    rows: int
    base: Score
    tuned: Score
    gained: int  # rows
    lost: int
    verdict: str  # better, worse or unclear
    difference: Score | None = None

    @property
    def cells(self) -> list[str]:
        base, tuned = self._spell(self.base), self._spell(self.tuned)
        return [TITLES[self.name], base, tuned, f"+{self.gained} -{self.lost}", self.verdict]

    def _spell(self, score: Score) -> str:
        if score.interval is None:
            return f"{score.value:.3f}"
        low, high = score.interval
        if score.count is None:
            return f"{score.value:.3f} ({low:.2f}-{high:.2f})"
        return f"{score.count}/{self.rows} ({100 * low:.0f}-{high:.0%})"


@dataclass(frozen=True)
class Attempt:
    """What one model made of one row."""

    loss: float
    answer: str | None
    checks: dict[str, bool]  # by the measures' names, for those that apply to the row


@dataclass(frozen=True)
class Compared:
    line: int
    prompt: list[tuple[str, str]]  # each message's role and text
    reference: str
    expected: str | None  # of the guard
    base: Attempt
    tuned: Attempt


@dataclass(frozen=True)
class Evaluation:
    model: str
    adapter: Path
    data: Path
    device: str
    time: str
    available: int  # rows that could have been tried
    max_new_tokens: int | None  # None if nothing was generated
    measures: list[Measure]
    rows: list[Compared]  # worst first
    notes: list[str]
    page: Path

    @property
    def verdict(self) -> str:
        found = {measure.verdict for measure in self.measures} - {"unclear"}
        return "mixed" if len(found) > 1 else next(iter(found), "unclear")

    @property
    def summary(self) -> str:
        rows = plural(len(self.rows), "row")
        if self.verdict == "unclear":
            return f"On {rows}, no difference between base and tuned is beyond chance."
        parts = [
            f"{verdict} in {', '.join(titles)}"
            for verdict in ("better", "worse")
            if (titles := [_NOUNS[m.name] for m in self.measures if m.verdict == verdict])
        ]
        return f"On {rows}, the tuned model is {', and '.join(parts)}."

    def describe(self) -> str:
        notes = (f"Note: {note}" for note in self.notes)
        lines = [line for text in (LEGEND, *notes, self.summary) for line in wrap(text, WIDTH)]
        scores = table([measure.cells for measure in self.measures], HEADERS)
        return "\n".join([scores, "", *lines, f"The rows are in {short_path(self.page)}"])

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "summary": self.summary,
            "base": self._scores("base"),
            "tuned": self._scores("tuned"),
            "change": {
                m.name: {"verdict": m.verdict, "gained": m.gained, "lost": m.lost}
                | (asdict(m.difference) if m.difference else {})
                for m in self.measures
            },
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
            "evaluated": len(self.rows),
            "html": self.page,
            "rows": [asdict(row) for row in self.rows],
        }

    def _scores(self, side: str) -> dict[str, Any]:
        """A measure that does not apply is null."""
        fields: dict[str, Any] = dict.fromkeys(TITLES)
        for measure in self.measures:
            score: Score = getattr(measure, side)
            if score.count is None:
                fields |= {measure.name: score.value, f"{measure.name}_interval": score.interval}
            else:
                counts = {"count": score.count, "of": measure.rows}
                fields[measure.name] = counts | {"rate": score.value, "interval": score.interval}
        return fields


_NOUNS = TITLES | {"stops": "stopping", "guard_agreement": "agreement with the guard"}
_PLAIN_FIELDS = ("model", "adapter", "data", "device", "available", "max_new_tokens", "notes")
