"""Where one run ends and the next begins, in a file that `nohup` or a scheduler has appended to."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from gpuready.findings.logs.events import Event

# What a later command of the same script meets when the training before it has failed.
_FOR_WANT_OF_OUTPUT = ("run.file-missing", "model.unavailable", "model.damaged", "data.missing")


class Sign(Enum):
    LAUNCH = auto()  # printed once, before any rank starts
    SET_UP = auto()  # training is being set up
    WORK = auto()  # any work, which may be a slower rank's, or follow the training
    STEP = auto()
    FINISH = auto()
    TRACEBACK = auto()  # one begins


class Landmark(NamedTuple):
    position: int
    sign: Sign


class _Part:
    """A stretch of the file that may be a run of its own."""

    def __init__(self, start: int, after: _Part | None = None):
        self.start, self.after = start, after
        self.signs: set[Sign] = set()
        self.steps = 0
        self.finished = False
        self.crash: Event | None = None  # the first since it last made a step
        self.reported = False  # its launcher has said that it failed

    def is_ended_by(self, sign: Sign) -> bool:
        if sign is Sign.LAUNCH:
            return bool(self.crash or self.reported or self.steps or self.finished)
        if self.reported or self.crash:
            others_go_on = self.crash and self.crash.line.rank and not self.reported
            return sign in (Sign.SET_UP, Sign.WORK, Sign.TRACEBACK) and not others_go_on
        return sign is Sign.SET_UP and bool(self.steps or self.finished)

    @property
    def is_a_run(self) -> bool:
        """Or else it is the rest of the part before it."""
        before, crash = self.after, self.crash
        if before is None or Sign.LAUNCH in self.signs:
            return True
        if not before.crash and not before.reported:
            return True
        if self.reported and not before.reported:  # its ranks failed one by one
            return self.steps > 1
        if self.steps or self.finished or Sign.SET_UP in self.signs:
            return bool(self.signs & {Sign.SET_UP, Sign.WORK})
        if not crash or crash.is_vague:
            return False
        # A logger prints the same traceback first, and Ctrl-C ends a process that hangs after it.
        is_echo = before.crash and crash.line.text == before.crash.line.text
        if is_echo or crash.code == "run.interrupted":
            return Sign.WORK in self.signs
        if before.crash and crash.entry != before.crash.entry:
            worked = Sign.WORK in self.signs or before.reported or not crash.frames
            return worked and crash.code not in _FOR_WANT_OF_OUTPUT
        return before.reported or bool(crash.entry) or not crash.frames


def starts_of_runs(events: Sequence[Event], landmarks: Sequence[Landmark]) -> list[int]:
    """The position of each run's first line."""
    parts = [_Part(1)]
    items: list[Landmark | Event] = [*landmarks, *events]
    for item in sorted(items, key=lambda item: item.position):
        part = parts[-1]
        if isinstance(item, Event):
            part.reported |= item.is_launchers
            if item.kind == "uncaught" or (item.kind == "message" and item.role == "fatal"):
                part.crash = part.crash or (None if item.is_launchers else item)
            continue
        if part.is_ended_by(item.sign):
            parts.append(part := _Part(item.position, part))
        part.signs.add(item.sign)
        part.finished |= item.sign is Sign.FINISH
        if item.sign is Sign.STEP:
            part.steps, part.finished = part.steps + 1, False
    return _joined(parts)


def _joined(parts: Sequence[_Part]) -> list[int]:
    runs: list[_Part] = []
    for part in parts:
        part.after = runs[-1] if runs else None
        while part.after and not part.is_a_run:
            whole = runs.pop()
            whole.signs |= part.signs
            whole.steps += part.steps
            whole.crash, whole.reported = whole.crash or part.crash, whole.reported or part.reported
            part = whole
        runs.append(part)
    return [run.start for run in runs]
