"""A run's output as it comes: how many steps it has logged, and for how long the loss is NaN."""

from __future__ import annotations

import math
import re
from collections import Counter

from gpuready.findings.logs.course import Count, Course
from gpuready.findings.logs.excerpts import Block, without_escapes
from gpuready.findings.logs.lines import Line, lines_of
from gpuready.findings.logs.losses import reading_in
from gpuready.findings.logs.marks import Mark, marks_in

_LONGEST_LINE = 1 << 16
_LAST_LINES = 8  # of each read, since only the newest count matters
_WORTH_READING = re.compile(rb"loss|train|finish|complete|done")
_ENDINGS = {Mark.FINISHED, Mark.EXITED, Mark.SAYS_FINISHED}
_STEP = re.compile(
    r"(?<!/)(?:\b|global_)(?:step|iter|iteration)\W{1,9}(\d{1,9})\b|\| {0,3}(\d{1,9})/\d", re.I
)
_EVALUATING = re.compile(r"\b(?:eval|valid|val(?![a-z])|test(?:ing)?(?![a-z]))(?!\S*\.py)", re.I)
_COUNTING = re.compile(rb"\d ?(?:/|of) ?\d|epoch")
_EACH_EPOCH = re.compile(r"epoch\W{0,3}\d+\]? ?(?:/|of|:|.{0,9}%\|)", re.I)


class Progress:
    def __init__(self) -> None:
        self.size = self.steps = self.nan_steps = 0
        self.finished = False  # it has said so since its last step
        self._rest, self._course, self._counts_epochs = b"", Course(), False
        # Every rank may log the same step, so we count steps' numbers, or else one rank's lines.
        self._numbered: set[object] = set()
        self._by_rank: Counter[int | None] = Counter()

    @property
    def count(self) -> Count | None:
        """Of the whole run's steps. A loop that counts its epochs may count only one's steps."""
        return None if self._counts_epochs else self._course.count

    def feed(self, data: bytes) -> None:
        self.size += len(data)
        data = self._rest + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._rest = data[end:][-_LONGEST_LINE:]
        texts = data[:end].splitlines()
        for text in texts[-_LAST_LINES:]:
            if _COUNTING.search(text.lower()):
                for line in lines_of([Block(0, 1, without_escapes(text))]):
                    self._course.read_counts(line, self.size)
                    self._counts_epochs |= bool(_EACH_EPOCH.search(line.whole))
        for text in texts:
            if _WORTH_READING.search(text.lower()):
                for line in lines_of([Block(0, 1, without_escapes(text))]):
                    self._read(line)
        self.nan_steps = max([len(self._numbered), *self._by_rank.values()])

    def _read(self, line: Line) -> None:
        if "train_runtime" in line.text or not (reading := reading_in(line)):
            self.finished |= bool(_ENDINGS & marks_in(line.text))
            return
        label = line.whole[: line.whole.lower().find("loss")]
        if _EVALUATING.search(label):
            return
        self.steps, self.finished = self.steps + 1, False
        # transformers' Trainer logs a NaN loss as zero, and only the gradient norm shows it.
        if not math.isfinite(reading.loss) or (reading.loss == 0 and reading.overflowed):
            if numbers := tuple(_STEP.findall(line.whole)):
                self._numbered.add(numbers)
            else:
                self._by_rank[line.named_rank] += 1
        elif reading.loss != 0 or reading.norm is not None:  # a bare zero says nothing either way
            self._numbered.clear()
            self._by_rank.clear()
