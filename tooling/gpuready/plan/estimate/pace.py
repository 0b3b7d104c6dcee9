"""From the time of one batch to the time of a run, with its range."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gpuready.catalog.speeds import SoundCard
from gpuready.plan.estimate.work import Work

# An all-reduce's bus bandwidth on a sound machine, in bytes a second, as NVSentinel has it.
_NVLINK, _PCIE = 150e9, 15e9
_SLOWER_WITH_PEERS = 1.5  # the top of the range, since no link between processes is timed
# Parameters a second that Adam updates on a CPU, as the ZeRO-Offload paper measured them.
_CPU_ADAM = {"deepspeed": 4e9, "fsdp": 0.7e9}


@dataclass(frozen=True)
class TimeEstimate:
    steps: int
    tokens: int
    seconds: float  # of the steps, without loading, evaluating and saving
    range: tuple[float, float]
    basis: str
    source: str  # the basis, in a phrase that follows "from"

    def describe(self, price: float | None) -> str:
        least, most = self.range
        text = f"about {duration(self.seconds)} ({duration(least)} to {duration(most)})"
        if price is not None:
            cost, low, high = (dollars(price * s / 3600) for s in (self.seconds, least, most))
            text += f" and {cost}" + (f" ({low} to {high})" if low != high else "")
        return text

    def to_json(self, price: float | None) -> dict[str, Any]:
        return {
            "tokens": self.tokens,
            "seconds": rounded(self.seconds),
            "range": [rounded(bound) for bound in self.range],
            "step_seconds": rounded(self.seconds / self.steps),
            "cost": None if price is None else rounded(price * self.seconds / 3600),
            "basis": self.basis,
            "source": self.source,
        }


@dataclass(frozen=True, kw_only=True)
class Pace:
    """Of one device that waits for no other."""

    batch_seconds: float
    update_seconds: float
    spread: tuple[float, float]  # the range, as multiples
    basis: str
    source: str
    card: SoundCard | None

    def estimate(self, work: Work) -> TimeEstimate:
        seconds = work.batches * self.batch_seconds + work.steps * self.update_seconds
        (least, most), hardware = self.spread, work.plan.hardware
        if hardware.world_size > 1:
            is_linked = self.card and self.card.nvlink and hardware.nodes == 1
            seconds += _bytes_exchanged(work) / (_NVLINK if is_linked else _PCIE)
            most *= _SLOWER_WITH_PEERS
        if offloading := _offloading_seconds(work):
            seconds += offloading
            most *= _SLOWER_WITH_PEERS
        bounds = (least * seconds, most * seconds)
        return TimeEstimate(work.steps, work.tokens, seconds, bounds, self.basis, self.source)


def _offloading_seconds(work: Work) -> float:
    """Gradients go down and weights come up, and all the ranks of a machine share its CPU."""
    plan, sharding = work.plan, work.plan.sharding
    if not (sharding and sharding.offloads_optimizer and plan.gpus):
        return 0
    share, weights = 1 / plan.hardware.world_size, work.size.parameters + work.size.head
    moved = 2 * work.trained * (work.batches + work.steps)
    if sharding.offloads_weights:
        bits = plan.quantization.bits.value or 16
        moved += weights * bits / 8 * (2 + work.forward_passes) * work.batches
    updating = work.steps * work.trained / plan.hardware.nodes / _CPU_ADAM[sharding.library.value]
    return moved * share / _PCIE + updating


def _bytes_exchanged(work: Work) -> float:
    """By one device over the run. An adapter's gradients are too small to count."""
    plan, parameters = work.plan, work.size.parameters
    stage = plan.sharding.stage if plan.sharding else 0
    weights = parameters * (plan.quantization.bits.value or 16) / 8
    gathered = (2 + work.forward_passes) * weights * work.batches if stage == 3 else 0
    # Whole gradients go round twice a step, and sharded ones once a batch.
    rounds = work.batches if stage >= 2 else 2 * work.steps
    return (gathered + 2 * work.trained * rounds) * (1 - 1 / plan.hardware.world_size)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.{int(seconds < 10 * 3600)}f} h"


def dollars(amount: float) -> str:
    return "under $0.01" if 0 < amount < 0.005 else f"${amount:,.{2 * (amount < 100)}f}"


def rounded(number: float) -> float:
    return float(f"{number:.3g}")
