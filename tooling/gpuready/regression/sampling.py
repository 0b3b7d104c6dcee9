"""Whether tokens could have been drawn from the logits that came with them.

Lay a position's tokens end to end on [0, 1], each as long as its probability, and take a random
point in the one that was drawn. If the sampler is right, these points are independent and uniform,
whatever the logits and whichever generator it uses. The count below any mark is then binomial, and
Chernoff's bound limits the chance of what was seen, with no approximation.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuready.engine.runner import Result
from gpuready.regression.compare import log_softmax

FALSE_ALARM = 1e-6  # at most, for a right sampler, over all the comparisons of one call

_ROUNDING = 1e-5  # of probabilities in single precision, at the edge of the nucleus
_TAIL = 2.0 ** -np.arange(4, 10)
_MARKS = np.concatenate([_TAIL, np.arange(1, 10) / 10, 1 - _TAIL])
_VIEWS = ("by likelihood", "by id", "from one draw to the next")

Points = NDArray[np.float64]  # [view][draw]


class Sample(NamedTuple):
    """A generation, with the logits before each of its tokens."""

    result: Result
    temperature: float = 0
    top_p: float = 1

    def __str__(self) -> str:
        return f"at temperature {self.temperature:g} and top-p {self.top_p:g}"


def fault(samples: Sequence[Sample]) -> str | None:
    """Each sample must have its own seed."""
    random, points = np.random.RandomState(0), []
    for sample in samples:
        tokens, logits = np.array(sample.result.run.tokens), np.asarray(sample.result.logits)
        if not len(tokens) or logits.shape[:1] != tokens.shape or not np.isfinite(logits).all():
            return f"{sample}, {len(tokens)} tokens do not each have a row of finite logits"
        if not 0 <= tokens.min() <= tokens.max() < logits.shape[1]:
            return f"{sample}, a token is outside the vocabulary"
        possible, placed = _place(sample, tokens, logits.astype(np.float64), random)
        if not possible.all():
            at = possible.argmin()
            return f"{sample}, token {tokens[at]} at position {at} cannot be drawn"
        points.append((str(sample), placed))
    points.append(("over all settings", np.hstack([placed for _, placed in points])))
    comparisons = len(points) * len(_VIEWS) * len(_MARKS) * 2
    for label, placed in points:
        for view, mark, share in _unlikely(placed, FALSE_ALARM / comparisons):
            return (
                f"{label}, {share:.1%} of {placed.shape[1]:,} draws lie where {mark:.1%} should,"
                f" {view}"
            )
    return None


def _place(
    sample: Sample,
    tokens: NDArray[np.int_],
    logits: NDArray[np.float64],
    random: np.random.RandomState,
) -> tuple[NDArray[np.bool_], Points]:
    """Whether each token could be drawn at all, and its points."""
    rows = np.arange(len(tokens))
    own = logits[rows, tokens][:, None]
    if not sample.temperature:
        return own[:, 0] == logits.max(axis=1), np.empty((len(_VIEWS), 0))
    odds = np.exp(log_softmax(logits / sample.temperature))
    lower_id = np.arange(logits.shape[1]) < tokens[:, None]
    likelier = (logits > own) | ((logits == own) & lower_id)
    possible = (odds * (logits > own)).sum(axis=1) < sample.top_p + _ROUNDING
    possible &= odds[rows, tokens] > 1e-20
    if sample.top_p < 1:
        ranked = -np.sort(-odds, axis=1)
        least = ranked[rows, (ranked.cumsum(axis=1)[:, :-1] < sample.top_p).sum(axis=1)]
        odds[odds < least[:, None]] = 0
        odds /= odds.sum(axis=1, keepdims=True)
    within = random.rand(len(rows)) * odds[rows, tokens]
    by_rank, by_id = ((odds * before).sum(axis=1) + within for before in (likelier, lower_id))
    return possible, np.array([by_rank, by_id, np.diff(by_id, prepend=0) % 1])


def _unlikely(points: Points, chance: float) -> Iterator[tuple[str, float, float]]:
    """The marks with too many or too few points below them, and those shares."""
    for view, row in zip(_VIEWS, points, strict=True):
        for mark in _MARKS if len(row) else ():
            share = float((row < mark).mean())
            sides = ((share, mark), (1 - share, 1 - mark))
            divergence = sum(seen * math.log(seen / due) for seen, due in sides if seen)
            if math.exp(-len(row) * divergence) < chance:
                yield view, mark, share
