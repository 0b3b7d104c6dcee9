"""How far two sets of predictions lie apart, and how far they may."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from gpuready.engine.checkpoint import Floats

_MOST_LISTED = 12
_ROWS_AT_ONCE = 128  # in double precision, a large vocabulary takes a megabyte a row


@dataclass(frozen=True)
class Limits:
    squared_error: float = 0  # normalised by the reference's own squares
    kl: float = 0  # nats
    agreement: float = 0  # the share of positions with the same likeliest token
    excused: float = 0  # the share of positions, the worst, that the means leave out


def limits_for(quant: str, *, tiny: bool, routed: bool) -> Limits:
    """The reference has the same rounded weights, so a float format differs from it only by the
    order of sums. Integer kernels also round the activations to bytes.

    Where a router's choice is nearly a tie, any error picks another expert, and that position is
    then far off through no fault. The tiny models have no tie that close for floats.
    """
    excused = 0.05 if routed else 0
    if not quant.startswith("q"):
        if tiny:
            return Limits(1e-9, 1e-8)
        return Limits(1e-4, 1e-4, excused=excused) if routed else Limits(1e-6, 1e-5)
    return Limits(1e-3, 2e-3, excused=excused) if tiny else Limits(1e-2, 3e-2, excused=excused)


@dataclass(frozen=True)
class Comparison:
    label: str
    limits: Limits
    positions: int
    differing: Sequence[int] = ()  # the positions whose likeliest token differs
    squared_errors: Sequence[float] = ()  # by position; empty for an engine that gives no logits
    kls: Sequence[float] = ()
    unusable: str | None = None

    def _mean(self, values: Sequence[float]) -> float:
        return fmean(sorted(values)[: len(values) - int(self.limits.excused * len(values))] or [0])

    @property
    def squared_error(self) -> float:
        return self._mean(self.squared_errors)

    @property
    def kl(self) -> float:
        return self._mean(self.kls)

    @property
    def agreement(self) -> float:
        return 1 - len(self.differing) / self.positions

    @property
    def fault(self) -> str | None:
        """What is beyond the limits, if anything. Written so that a NaN is."""
        if self.unusable or not self.positions:
            return f"{self.label}: {self.unusable or 'there are no predictions'}"
        limits, faults = self.limits, []
        if not self.squared_error <= limits.squared_error:
            faults.append(
                f"squared error {self.squared_error:.1e} (limit {limits.squared_error:g})"
            )
        if not self.kl <= limits.kl:
            worst = int(np.argmax(self.kls))
            faults.append(f"KL {self.kl:.1e} (limit {limits.kl:g}), worst at position {worst}")
        if not self.agreement >= limits.agreement:
            faults.append(f"{self.describe_agreement()} (limit {limits.agreement:.0%})")
        return f"{self.label}: {'; '.join(faults)}" if faults else None

    def describe_agreement(self) -> str:
        listed = ", ".join(map(str, self.differing[:_MOST_LISTED]))
        more = ", ..." if len(self.differing) > _MOST_LISTED else ""
        where = f", differing at position {listed}{more}" if self.differing else ""
        return f"{self.agreement:.0%} of {self.positions} top tokens agree{where}"

    def describe(self) -> str:
        if not self.kls:
            return self.describe_agreement()
        return f"squared error {self.squared_error:.0e}, KL {self.kl:.0e}"


def compare(label: str, found: Floats | None, expected: Floats, limits: Limits) -> Comparison:
    if found is None or not found.size:
        return Comparison(label, limits, 0, unusable="the engine wrote no logits")
    if found.shape != expected.shape:
        unusable = f"the logits have shape {found.shape}, not {expected.shape}"
        return Comparison(label, limits, 0, unusable=unusable)
    for side, logits in (("logits", found), ("reference logits", expected)):
        if len(bad := np.flatnonzero(~np.isfinite(logits).all(axis=1))):
            unusable = f"the {side} hold NaN or infinity at {len(bad)} positions, from {bad[0]} on"
            return Comparison(label, limits, 0, unusable=unusable)
    energy, squared_errors, kls = 0.0, [], []
    for start in range(0, len(found), _ROWS_AT_ONCE):
        ours, theirs = (
            x[start : start + _ROWS_AT_ONCE].astype(np.float64) for x in (found, expected)
        )
        energy += float((theirs**2).sum()) / len(found)
        squared_errors += ((ours - theirs) ** 2).sum(axis=1).tolist()
        kls += kl_divergence(theirs, ours).tolist()
    if not energy:
        return Comparison(label, limits, 0, unusable="the reference logits are all zero")
    differing = np.flatnonzero(found.argmax(axis=1) != expected.argmax(axis=1)).tolist()
    return Comparison(
        label, limits, len(found), differing, [error / energy for error in squared_errors], kls
    )


def kl_divergence(
    reference: NDArray[np.float64], other: NDArray[np.float64]
) -> NDArray[np.float64]:
    log_p, log_q = log_softmax(reference), log_softmax(other)
    return np.asarray(np.maximum((np.exp(log_p) * (log_p - log_q)).sum(axis=1), 0))


def log_softmax(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))
