"""What the checks may ask of an engine on one model. Each engine has an adapter that answers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gpuready.engine.runner import Result
from gpuready.findings import Finding
from gpuready.regression.compare import Comparison
from gpuready.regression.sampling import Sample
from gpuready.telemetry.thresholds import Thresholds

TIMEOUT = 600  # seconds for one run, so that a hang becomes a finding
_FLOOR_BYTES_PER_SECOND = 2e8


def floor_for(model: Path) -> float:
    """A real model's least tok/s: a tenth of what one slow core reads. It is there to catch a
    collapse; smaller changes are the baseline's job."""
    return _FLOOR_BYTES_PER_SECOND / model.stat().st_size


class NoData(Exception):
    """The question does not arise for this engine or model, and why."""


class Repeat(NamedTuple):
    """Two runs that must give the same output."""

    label: str
    first: Result
    second: Result
    model: str = ""  # if it is not the adapter's own


class Claim(NamedTuple):
    """Something that the engine did, beside what it should have done."""

    what: str
    found: object
    expected: object


class CacheRuns(NamedTuple):
    """The same work with every expert cached, and with fewer."""

    full: Result
    smaller: dict[int, Result]  # by slots a layer
    others: Sequence[Repeat] = ()  # of other models, each with all and with few
    lru: Iterable[Claim] | None = None  # its counts, where its routing is known


class Adapter:
    """An adapter overrides `time`, and whichever others its engine can answer."""

    engine = ""
    activities: tuple[str, ...] = ()  # that its profile must have
    routed = False  # so that it must report a hit rate
    is_export = False  # so that the cost of its quantization is asked for

    def __init__(self, name: str, thresholds: Thresholds):
        self.name = name
        self.quant: str | None = None
        self.thresholds = thresholds
        self.floor = thresholds.tiny_tok_s_floor
        self.comparisons: list[Comparison] = []  # once the oracle has been asked

    @cached_property
    def timed(self) -> Result:
        return self.time().checked()

    def time(self) -> Result:
        """Decode with the model in memory, several times over if that is cheap."""
        raise NotImplementedError

    def compare_with_oracle(self) -> list[Comparison]:
        raise NoData(f"{self.engine} writes no logits, so nothing shows that its answers are right")

    def repeats(self) -> Iterator[Repeat]:
        raise NoData(f"{self.engine} prints no tokens")

    def samples(self) -> list[Sample]:
        raise NoData(f"{self.engine} writes no logits")

    def interface(self) -> Iterable[Claim]:
        raise NoData("only our own engine's flags are known")

    def cache_runs(self) -> CacheRuns:
        raise NoData(f"{self.engine} has no expert cache")

    def quantization_cost(self) -> Finding:
        raise NoData(f"{self.engine} writes no logits")

    def compare_with_baseline(self) -> Finding:
        raise NoData("only our own engine is kept as a baseline")
