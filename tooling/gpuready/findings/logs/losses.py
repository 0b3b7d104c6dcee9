"""Whether the loss that a run logs went wrong, and stayed so."""

from __future__ import annotations

import math
import re
from typing import Literal, NamedTuple

from gpuready.findings.logs.lines import Line
from gpuready.findings.logs.marks import EVAL_LOSS, LOSS

_NUMBER = r"(-?(?:nan|inf\b|\d{1,30}(?:\.\d{0,30})?(?:e[+-]?\d{1,3})?))"
_NOT_TRAINING = "".join(f"(?<!{name}[ /-])" for name in ("eval", "val", "valid", "ation", "test"))
_LOSS = re.compile(
    rf"(?:\b{_NOT_TRAINING}|(?:train|running|avg|step|total|lm)_){LOSS}{_NUMBER}", re.I
)
# A part of the loss, or a loss of the script's own naming: it shows a step, and is not judged.
_OTHER_LOSS = re.compile(
    r"^(?!.*(?:eval|val|test|best)).*?(?:[a-z]_loss|\bloss[_/]\w{1,20})['\"]? ?[:=] ?-?\d+\.\d{3}",
    re.I,
)
_EVAL_LOSS = re.compile(f"({EVAL_LOSS}){_NUMBER}", re.I)
_NORM = re.compile(rf"""grad[_ ]?norm['"]? ?[:= ] {{0,9}}['"]?(?:tensor\()?{_NUMBER}""", re.I)
_BAR_STEP = re.compile(r"\| {0,3}(\d{1,9})/\d")
_ALL_RIGHT = re.compile(r"acc\w*\W{1,4}(?:1\.0+|100(?:\.0+)?)(?![\d.])", re.I)
_STAYED = 3  # readings in a row. fp16's loss scaling makes single gradients overflow on purpose.
_NEARLY_ZERO = 0.01


class Reading(NamedTuple):
    line: Line
    loss: float
    norm: float | None

    @property
    def overflowed(self) -> bool:
        return not math.isfinite(self.loss) or not math.isfinite(self.norm or 0)


def reading_in(line: Line) -> Reading | None:
    if line.text.startswith("wandb:") or not (found := _LOSS.search(line.whole)):
        return None
    norm = _NORM.search(line.whole)
    return Reading(line, float(found[1]), float(norm[1]) if norm else None)


class Trouble(NamedTuple):
    kind: Literal["loss", "gradients", "zero"]
    line: Line  # where it began
    lasted: bool


class Losses:
    def __init__(self) -> None:
        self._good: Reading | None = None
        self._bad: list[Reading] = []  # since the last good one
        self._latest: object = None
        self.nan_evaluations: dict[str, Line] = {}  # of each loss whose latest reading is NaN

    def add_evaluation(self, line: Line) -> None:
        for label, number in _EVAL_LOSS.findall(line.whole):
            name = re.sub("[^a-z0-9]", "", label.lower())
            if math.isnan(float(number)):
                self.nan_evaluations.setdefault(name, line)
            else:
                self.nan_evaluations.pop(name, None)

    def add(self, line: Line) -> bool:
        """Whether the line shows a further step of training."""
        if not (reading := reading_in(line)):
            return bool(_OTHER_LOSS.search(line.text)) and not line.text.startswith("wandb:")
        bar = _BAR_STEP.search(line.whole)
        if bar and bar[1] == self._latest:  # drawn again, as it is after a crash
            return False
        self._latest = bar and bar[1]
        if reading.overflowed or self._is_void(reading):
            self._bad.append(reading)
        else:
            self._good, self._bad = reading, []
        return True

    def _is_void(self, reading: Reading) -> bool:
        """Zero is a sound loss for GRPO, and is what a very small one is rounded to."""
        converged = self._good is not None and abs(self._good.loss) < _NEARLY_ZERO
        learning = bool(reading.norm) or "reward" in reading.line.whole
        converged |= bool(_ALL_RIGHT.search(reading.line.whole))
        return reading.loss == 0 and not learning and not converged

    @property
    def never_learnt(self) -> bool:
        return self._good is None

    @property
    def trouble(self) -> Trouble | None:
        if not (bad := self._bad):
            return None
        first, lasted = bad[0].line, len(bad) >= _STAYED
        if not math.isfinite(bad[-1].loss):
            return Trouble("loss", first, lasted)
        if bad[-1].loss != 0:
            return Trouble("gradients", first, False) if lasted else None
        overflowed = any(reading.overflowed for reading in bad)
        if self._good and not (lasted or (overflowed and len(bad) > 1)):
            return None
        # transformers' Trainer logs a NaN loss as zero.
        return Trouble("loss" if overflowed or self._good else "zero", first, lasted)
