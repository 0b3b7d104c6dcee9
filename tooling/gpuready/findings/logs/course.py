"""How far a run got, by its bars, its counters and its last words, and whether that is its end."""

from __future__ import annotations

import re
from typing import NamedTuple

from gpuready.findings.logs.lines import Line
from gpuready.findings.logs.marks import Mark

_BAR = re.compile(
    r"%(?:\|[^|]{0,300}\|| (?=\d+/\d+ \[)) {0,3}(\d{1,9})/(\d{1,9})(?![\w.])"
    r"(?: \[([\d:]{1,12})([^\]]{0,40}))?"
)
_LABEL = re.compile(r"([^\]\)]{1,60}): {1,3}\d{1,3}$")
_TRAINING = re.compile(
    r"train|tun|epoch|step|iter|loss|batch|\bep\b|sft|[dpr]po|训练|^[\d .:]+$", re.I
)
_OTHER_WORK = re.compile(
    r"load|map\b|filter|split|dataset|token|process|eval|valid|\bval\b|test|predict|sanity|generat",
    re.I,
)
_OF = r"[ :=\[(]{0,9}(\d{1,9}) {0,3}(?:/|of) {0,9}(\d{1,9})\b"
_STEP = re.compile(
    rf"(?:step|iter|iteration|batch){_OF}"
    r"|\[ {0,9}(\d{1,9})/(\d{1,9}) \d*:"  # Trainer in a notebook
    r"|(?<![\d/])(\d{1,9})/(\d{1,9}) (?:\[[=.>]{9}|━)",  # Keras
    re.I,
)
_EPOCH = re.compile(rf"epoch{_OF}", re.I)
_PERIODIC = re.compile(r"(?:checkpoint|ckpt|step|epoch|iter)\W{0,2}_?\d|\bbest\b|\bstate\b", re.I)
_FINAL = re.compile(r"final|\blast\b", re.I)
_SUMMARY = re.compile(r"final|\bbest\b|initial")
_OF_A_PART = re.compile(r"(?:epoch|step|batch|iter\w*|fold|round|chunk)\W{0,3}\d", re.I)
_MODEL = re.compile(r"model|adapter|lora|weights|模型", re.I)
_CHECKPOINT = re.compile(r"[^\s'\"`=]{0,300}(?:checkpoint-|global_step_?)\d{1,9}\b")
_LATE_STEPS = 3  # A loop sums up after its bar.
_LAST_LINES = 12
_MOST_BARS = 100


class Count(NamedTuple):
    done: int
    total: int
    at: int  # its position in the log
    stride: int = 1  # since the reading before
    seconds: int = 0

    @property
    def is_full(self) -> bool:
        return self.done >= self.total

    @property
    def is_nearly_full(self) -> bool:
        """The last step need not be logged, and a bar that is wiped need not be drawn full."""
        return self.total - self.done <= max(self.stride, 1) and self.done > self.total / 2


def shape_of(text: str) -> str:
    """What stays the same when a line is printed again with other figures."""
    return re.sub(r"[\d\s]+", " ", text[:300]).strip()


class Course:
    def __init__(self) -> None:
        self.steps = 0  # the logged steps among the lines that were read
        self.count: Count | None = None  # of the outermost loop that trains
        self.checkpoint: str | None = None  # the last that it saved
        # Positions of the last line of each kind, or 0.
        self.stepped_at = self.finished_at = self.saved_at = self.moved_at = self.last_at = 0
        self._began_at = self._closed_at = self._model_saved_at = self._new_bar_at = 0
        self._bars: dict[tuple[str, int], Count] = {}
        self._last_bar: Count | None = None
        self._drawn_again: set[tuple[str, int]] = set()
        self._epoch: Count | None = None
        self._first_epoch = 1
        self._steps_at_count = self._steps_at_epoch = self._steps_in_an_epoch = 0
        self._saves: dict[str, int] = {}
        self._labels: dict[str, str] = {}  # of losses, each with its first line
        self._is_trainer = False

    def read_counts(self, line: Line, position: int) -> bool:
        """Whether a bar shows new work."""
        self.last_at = position
        moved = False
        if "%|" in line.whole or ("% " in line.whole and _BAR.search(line.whole)):
            for bar in _BAR.finditer(line.whole):
                moved |= self._read_bar(line.whole[: bar.start()][-70:], bar, position)
        elif (step := _STEP.search(line.whole)) and not _OTHER_WORK.search(
            line.text[: line.text.find(step[0])][-20:]
        ):
            done, total = (int(number) for number in step.groups() if number)
            self._note_count(Count(done, total, position, done - (self.count or (0,))[0]))
            if step[0].startswith("["):  # It counts all steps, and rounds its epoch down.
                return False
        if (epoch := _EPOCH.search(line.whole)) and (done := int(epoch[1])) <= int(epoch[2]):
            self._first_epoch = min(self._first_epoch, done)
            if not self._epoch or self._epoch.done != done + 1 - self._first_epoch:
                self._steps_in_an_epoch = self.steps - self._steps_at_epoch
                self._steps_at_epoch = self.steps
            self._epoch = Count(done + 1 - self._first_epoch, int(epoch[2]), position)
        return moved

    def _read_bar(self, before: str, bar: re.Match[str], position: int) -> bool:
        if "B/s" in (rate := bar[4] or ""):
            return False  # uploads go on after a crash, and need not be drawn full
        label = named[1] if (named := _LABEL.search(before)) else ""
        key, done = (shape_of(label), int(bar[2])), int(bar[1])
        earlier = self._bars.pop(key, None)
        parts = reversed((bar[3] or "").split(":"))
        seconds = sum(int(part or 0) * 60**place for place, part in enumerate(parts))
        count = Count(done, key[1], position, done - (earlier or (0,))[0], seconds)
        self._bars[key] = self._last_bar = count
        if len(self._bars) > _MOST_BARS:
            del self._bars[next(iter(self._bars))]
        trains = not label.strip() or (_TRAINING.search(label) and not _OTHER_WORK.search(label))
        outer = self.count
        is_inner = outer and not outer.is_nearly_full and outer.seconds > seconds
        if (
            trains
            and "examples" not in rate
            and (not is_inner or (outer and outer.total == key[1]))
        ):
            self._note_count(count)
        is_first_since_crash = key not in self._drawn_again
        self._drawn_again.add(key)
        if not earlier or done < earlier.done or (earlier.is_full and is_first_since_crash):
            self._new_bar_at = position
            return True
        if done == earlier.done or is_first_since_crash:
            return False
        self.moved_at = position
        return True

    def _note_count(self, count: Count) -> None:
        if count.done <= count.total:
            self.count, self._steps_at_count = count, self.steps

    def note_crash(self) -> None:
        """Each open bar is drawn once more as the process exits."""
        self._drawn_again.clear()

    def note_beginning(self, position: int) -> None:
        self._began_at = self.moved_at = position

    def note_step(self, line: Line, position: int) -> bool:
        """Whether it is one: a summary of the run names a loss too, in words of its own."""
        label = shape_of(line.text.lower().partition("loss")[0])
        is_new = self._labels.setdefault(label, line.text) == line.text
        if is_new and (self.has_finished or _SUMMARY.search(label)):
            return False
        self.steps, self.stepped_at = self.steps + 1, position
        self._is_trainer = line.text.startswith("{'loss'") and "'epoch'" in line.text
        return True

    def believes(self, line: Line) -> bool:
        """A script's own word that training is over. A shell may echo it whatever happened."""
        if _OF_A_PART.search(line.text) and not re.search("early|after|final", line.text, re.I):
            return False
        return not self._is_trainer or bool(self.count and self.count.is_full)

    def read_last_words(self, line: Line, position: int, marks: set[Mark]) -> None:
        if Mark.CHECKPOINT in marks and (path := _CHECKPOINT.search(line.text)):
            self.checkpoint = path[0]
        if not marks & {Mark.SAVED, Mark.CLOSED}:
            return
        self.saved_at = position if Mark.SAVED in marks else self.saved_at
        first_at = self._saves.setdefault(shape_of(line.text), position)
        is_periodic = first_at < self.stepped_at or _PERIODIC.search(line.text)
        if not is_periodic or _FINAL.search(line.text):
            self._closed_at = position
            if Mark.SAVED in marks and _MODEL.search(line.text):
                self._model_saved_at = position

    @property
    def has_finished(self) -> bool:
        """It has said so since its last step."""
        return self.finished_at > self.stepped_at

    @property
    def has_trained(self) -> bool:
        return bool(self.steps or self.checkpoint or (self.count and self.count.done))

    @property
    def reached_its_end(self) -> bool:
        bar, count, epoch = self._last_bar, self.count, self._epoch
        is_open = bar and not (bar.is_full or bar.is_nearly_full)
        in_a_bar = is_open and bar and bar.at >= self.last_at - 1
        if self.has_finished:  # A bar that was stopped early is drawn once more.
            return not (in_a_bar and self._new_bar_at > self.finished_at)
        if in_a_bar or (epoch and not epoch.is_full and (count or self.steps)):
            return False
        if count and not (count.is_full or count.is_nearly_full):
            return False
        if count and count.is_full and self.steps - self._steps_at_count <= _LATE_STEPS:
            return bool(self.steps) or self._began_at < count.at
        if self._is_trainer:  # which always ends with train_runtime
            return False
        if is_open and bar and bar.at > max(self.stepped_at, self.last_at - _LAST_LINES):
            return False
        in_last_epoch = self.steps - self._steps_at_epoch
        if epoch and not count and in_last_epoch >= self._steps_in_an_epoch > 0:
            return True
        if self.has_trained:
            return self._closed_at > max(self.stepped_at, count.at if count else 0)
        return self._model_saved_at > max(self._began_at, self.last_at - _LAST_LINES)
