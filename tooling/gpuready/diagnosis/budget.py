"""A run's pace: when it will end, for how much, and whether its budget and its disk will last."""

from __future__ import annotations

import contextlib
import itertools
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gpuready.base.commands import short_path
from gpuready.base.console import plural, size
from gpuready.base.files import nearest_existing
from gpuready.diagnosis.saver import State
from gpuready.plan.checkpoints import checkpoints_in, newest_whole
from gpuready.plan.estimate.pace import dollars, duration

_EARLY_SECONDS, _EARLY_STEPS = 60.0, 3  # of training, before its pace is believed
_RESERVE_SHARE, _MOST_RESERVE = 0.1, 300.0  # of a budget, kept for the last checkpoint
_DISK_SECONDS = 30.0  # between looks at the disk


@dataclass(frozen=True)
class Budget:
    seconds: float | None = None
    price: float | None = None  # dollars an hour
    began: float = field(default_factory=time.monotonic)

    @property
    def spent(self) -> float:
        return time.monotonic() - self.began

    @property
    def left(self) -> float:
        return math.inf if self.seconds is None else self.seconds - self.spent

    def describe(self, seconds: float) -> str:
        cost = "" if self.price is None else f" and {dollars(self.price * seconds / 3600)}"
        return duration(seconds) + cost


class Pacer:
    def __init__(
        self, budget: Budget, note: Callable[[str], None], estimate: float | None, folder: Path
    ):
        """`estimate` is the preflight's seconds for a step, and `folder` where the run writes."""
        self.budget, self._note, self._estimate, self._folder = budget, note, estimate, folder
        self._first = self._last = (0.0, 0)  # when each step was first seen
        self._steps = 0
        self._said: set[str] = set()
        self._free: list[tuple[float, int]] = []

    def count(self, step: int, steps: int) -> None:
        """The first step is left out of the pace, since it includes warming up."""
        if (step, steps) == (self._last[1], self._steps):
            return
        if steps != self._steps or step < self._last[1] or not self._first[1]:
            self._first = (time.monotonic(), step)
        self._last, self._steps = (time.monotonic(), step), steps

    @property
    def step_seconds(self) -> float | None:
        (began, first), (now, last) = self._first, self._last
        return (now - began) / (last - first) if last > first else None

    @property
    def _needed(self) -> float:
        return (self._steps - self._last[1]) * pace if (pace := self.step_seconds) else math.inf

    def seconds_until_due(self, state: State | None, has_ended: bool) -> float:
        """Until the run must be told to save. One that is about to end gets all of its time."""
        if (whole := self.budget.seconds) is None:
            return math.inf
        left, reserve = self.budget.left, min(_RESERVE_SHARE * whole, _MOST_RESERVE)
        slowest = state.longest if state else self.step_seconds or 0
        is_ending = self._needed + slowest + reserve / 2 < left and self._needed < reserve
        if has_ended or is_ending:
            return left
        # The step under way must end, and with several ranks the next one too.
        return left - min(reserve + 2 * slowest, whole / 2)

    def forecast(self, state: State | None) -> None:
        (began, first), (now, last) = self._first, self._last
        if (pace := self.step_seconds) and last < self._steps:
            if now - began >= _EARLY_SECONDS and last - first >= _EARLY_STEPS:
                self._tell_end(pace)
            if not self._free or now - self._free[-1][0] >= _DISK_SECONDS:
                with contextlib.suppress(OSError):  # a checkpoint may be deleted as we measure it
                    self._watch_disk(state)

    def _once(self, subject: str, message: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            self._note(message)

    def _tell_end(self, pace: float) -> None:
        budget, needed = self.budget, self._needed
        against = f", against an estimate of {self._estimate:.3g} s" if self._estimate else ""
        clock = time.strftime("%a %H:%M", time.localtime(time.time() + needed))
        total = budget.describe(budget.spent + needed)
        ending = f"the last one comes in {duration(needed)}, on {clock}, after {total} in all"
        self._once("end", f"a step takes {pace:.3g} s{against}, so {ending}")
        if budget.seconds and needed > budget.left:
            reached = self._last[1] + int(max(budget.left, 0) / pace)
            self._once(
                "budget",
                f"WARNING it needs {total}, and the budget is {budget.describe(budget.seconds)}:"
                f" it will be stopped about {reached / self._steps:.0%} of the way",
            )

    def _watch_disk(self, state: State | None) -> None:
        folder = Path(state.folder) if state else self._folder
        free = shutil.disk_usage(nearest_existing(folder)).free
        self._free.append((time.monotonic(), free))
        why = (state and _checkpoints_beyond(free, state)) or self._trend_beyond(free)
        if why:
            self._once(
                "disk",
                f"WARNING the disk of {short_path(folder)} will fill before the end: {why}, and"
                f" {size(free)} is free. Make room now, as by deleting older checkpoints",
            )

    def _trend_beyond(self, free: int) -> str | None:
        """By the most that was free in each third, so that a download or a rotation is no trend."""
        if not (third := len(self._free) // 3):
            return None
        parts = (self._free[-3 * third :][n * third : (n + 1) * third] for n in range(3))
        peaks = [(part[0][0], max(amount for _, amount in part)) for part in parts]
        rate = min((a[1] - b[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(peaks))
        is_short = third > 1 and rate * self._needed > free
        return f"it loses {size(rate * 3600)} an hour" if is_short else None


def _checkpoints_beyond(free: int, state: State) -> str | None:
    present = checkpoints_in(Path(state.folder))
    if not (whole := newest_whole(Path(state.folder))) or whole[0] != present[0]:
        return None  # one is being written
    newest, saved = whole
    each = sum(file.stat().st_size for file in newest.rglob("*") if file.is_file())
    steps = [int(path.name.partition("-")[2]) for path in present[:2]]
    # After a resumption the last two may lie closer together than the run's own do.
    apart = max((saved.save_steps or 0) if steps[1:] else 0, steps[0] - sum(steps[1:]), 1)
    more = math.ceil((state.steps - saved.global_step) / apart)
    if state.limit:  # the oldest goes only once the new one is written
        more = min(more, max(state.limit + 1 - len(present), 1))
    return f"it needs room for {plural(more, 'checkpoint')} of {size(each)}" * (more * each > free)
