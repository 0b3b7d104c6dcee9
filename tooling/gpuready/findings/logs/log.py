"""One log, read into the errors of its last run and how far that run got."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, Literal

from gpuready.findings.codes import CODES
from gpuready.findings.logs.course import Course, shape_of
from gpuready.findings.logs.events import BOX, Event
from gpuready.findings.logs.excerpts import excerpts
from gpuready.findings.logs.lines import Line, lines_of
from gpuready.findings.logs.losses import Losses
from gpuready.findings.logs.marks import Mark, marks_in
from gpuready.findings.logs.runs import Landmark, Sign, starts_of_runs
from gpuready.findings.logs.settings import Settings
from gpuready.findings.signatures import UNKNOWN, Signature, match
from gpuready.findings.signatures.frames import Frame, frame_in

MOST_EARLIER = 3  # runs that are read beside the last
_FOLLOWING_LINES = 8  # that may still belong to a message
_MOST_FRAMES = 200
_OPENING_LINES, _SHORTEST_OPENING = 3, 15
_NAME = r"(?:[\w]{1,60}\.){0,9}[A-Z_]\w{0,60}"
_RAISED = re.compile(rf"{_NAME}(?:Error|Exception|Interrupt|Failed)(?::|$)|(?:Exception|Error): ")
# Where a traceback says that one comes next.
_ANY_RAISED = re.compile(rf"(?![A-Z]+\b){_NAME}(?:: |:?$)|(?:\w{{1,60}}\.){{1,9}}error: ")
# With no heading before it, as for a SyntaxError or in a part that was pasted.
_FIRST_FRAME = re.compile(r'File "[^"]{1,400}", line \d{1,9}(?:, in |$)')
_ENTRY_POINT = re.compile(r"__main__|/cli/|/launcher|/run\.py")
_NEW_RECORD = re.compile(
    r"[\[{]|[EWI]\d{4} |wandb:|s(?:run|lurmstepd)|frame #|- \w+ - |(?:INFO|ERROR)\b|[=-]{9}"
    r"|Original exception was|Set the environment variable HYDRA"
)
_SOURCE_COLUMN = re.compile(r"  [\w.]{1,60}\.py:\d{1,9}$")  # which rich's logging adds
_HOST = re.compile(r"host +: (\S+)|^([\w.-]{1,99}):\d{1,9}:\d{1,9} \[")
_RANKS_PID = re.compile(r"(?:\(pid: |Sending process |subprocess |\] process )(\d{1,9})\b")
_RANK_IN_SUMMARY = re.compile(r"rank +: (\d{1,5}) ")  # torchrun's, above the exit code
_ACTORS_PID = re.compile(r"\bpid=(\d{1,9})")
_SIGNS = {Mark.LAUNCH: Sign.LAUNCH, Mark.SET_UP: Sign.SET_UP, Mark.LOADING: Sign.WORK}


@dataclass
class Log:
    source: str
    events: list[Event] = field(default_factory=list)
    course: Course = field(default_factory=Course)
    losses: Losses = field(default_factory=Losses)
    settings: Settings = field(default_factory=Settings)
    hosts: set[str] = field(default_factory=set)
    ranks: set[int] = field(default_factory=set)  # the process ids that its launcher names
    actors: set[int] = field(default_factory=set)  # those of Ray's, which share GPUs on purpose
    last: Line | None = None
    resume: str | None = None  # the command, as `watch` logged it
    cut_traceback: Event | None = None  # one that lacks its exception
    earlier: list[Log] = field(default_factory=list)  # the runs before this one, oldest first


@dataclass
class _Process:
    """What one rank is in the middle of printing."""

    frames: list[Frame] | None = None  # in a traceback
    cut: Event | None = None  # stands for that traceback, should its exception never come
    survives: bool = False
    text: str = ""  # its previous line
    marks: set[Mark] = field(default_factory=set)
    open: Event | None = None  # a message that may go on
    raised: Event | None = None  # the first of its latest chain
    chained: bool = False
    wrapped: bool = False  # the next traceback goes on from this one, in another process


def read_log(file: BinaryIO, source: str, rank: int | None = None, *, first_line: int = 1) -> Log:
    lines = list(lines_of(excerpts(file, first_line), rank))
    whole = _Reader(source, lines)
    # Whatever one command of `watch` or `train` does is one run.
    ours = whole.commands
    before = ours[0] if ours else len(lines) + 1
    found = starts_of_runs(whole.log.events, whole.landmarks)
    starts = [start for start in found if start < before] + ours
    if len(starts) < 2:
        return whole.log
    spans = itertools.pairwise([*starts[-MOST_EARLIER - 1 :], len(lines) + 1])
    *earlier, last = (_Reader(source, lines[start - 1 : end - 1]).log for start, end in spans)
    last.earlier = earlier
    return last


def _match_whole_message(event: Event) -> None:
    """A message may go on below, or be wrapped there, even in the middle of a word."""
    reads_names = event.signature and event.signature.read
    if (
        event.is_exception
        and event.more
        and (event.code == UNKNOWN or event.is_broad or reads_names)
    ):
        glued = event.line.text + "".join(event.more)
        found = match(f"{event.text}\n{glued}", event.frames)
        if found and (not event.signature or found.code != UNKNOWN):
            event.signature = found


class _Reader:
    def __init__(self, source: str, lines: Sequence[Line]):
        self.log = Log(source)
        self.landmarks: list[Landmark] = []
        self.commands: list[int] = []  # where each of our own begins
        self._ended = False  # by a verdict, whatever the run says as it winds down
        self._crashed: Event | None = None  # and has not worked since
        self._in_hook = False  # what `watch --on-exit` prints says nothing of the run
        self._opening: dict[str, bool] = {}  # and whether a run prints it only once
        self._processes: dict[int | None, _Process] = {}
        for position, line in enumerate(lines, 1):
            self._read(line, position)
        for event in self.log.events:
            for link in (event, *event.chain):
                _match_whole_message(link)
        cut = (process.cut for process in self._processes.values() if process.cut)
        self.log.cut_traceback = max(cut, key=lambda event: event.position, default=None)

    def _read(self, line: Line, position: int) -> None:
        if line.after_gap:
            self._processes.clear()
        process = self._processes.setdefault(line.rank, _Process())
        text = _SOURCE_COLUMN.sub("", line.text.strip(BOX)).rstrip()
        marks = marks_in(text)
        self._in_hook = Mark.HOOK in marks or (self._in_hook and Mark.START not in marks)
        if self._in_hook:
            return
        if Mark.RESUME in marks:
            self.log.resume = text.partition("to resume: ")[2]
            return
        self.log.last = line
        if Mark.START in marks:
            self.commands.append(position)
            self.log.hosts.add(text.split()[3].removesuffix(":"))
            self.log.settings.read(text)
            return
        self._note_facts(line, position, text, marks)
        process.chained |= Mark.CHAINED in marks and not process.wrapped
        if Mark.WRAPPER in marks and (process.frames or not _RAISED.match(text)):
            process.frames, process.wrapped, process.open = process.frames or [], True, None
            process.cut = self._event(line, position, "raised", None, process.frames)
        elif Mark.TRACEBACK in marks or (process.frames is None and _FIRST_FRAME.match(text)):
            self._begin_traceback(process, line, position, marks)
            self._in_traceback(process, line, position, text)
        elif Mark.VERDICT in marks:
            code, _, meaning = text.partition("[")[2].partition("] ")
            verdict = Signature(code, meaning, (), role="fatal", unless=("gpu.unhealthy",))
            if code in CODES:
                self.log.events.append(self._event(line, position, "uncaught", verdict))
                self._ended = True
        elif self._in_traceback(process, line, position, text) or Mark.CHAINED in marks:
            process.open = None
        elif _RAISED.match(text) or (process.frames and _ANY_RAISED.match(text)):
            self._add_exception(process, line, position, text)
        elif self._note_progress(process, line, position, marks):
            process.open = None
        else:
            self._add_message(process, line, position, text, marks)
        process.text, process.marks = text, marks

    def _event(
        self,
        line: Line,
        position: int,
        kind: Literal["uncaught", "raised", "message", "advisory"],
        signature: Signature | None,
        frames: Sequence[Frame] = (),
    ) -> Event:
        log = self.log
        return Event(log.source, line, position, kind, signature, log.course.steps, tuple(frames))

    def _note_facts(self, line: Line, position: int, text: str, marks: set[Mark]) -> None:
        log = self.log
        if Mark.HOST in marks and (host := _HOST.search(text)):
            log.hosts.add(host[host.lastindex or 0])
        if Mark.PID in marks:
            log.ranks.update(map(int, _RANKS_PID.findall(text)))
        if "pid=" in line.whole:
            log.actors.update(map(int, _ACTORS_PID.findall(line.whole)))
        if Mark.SETTING in marks:
            log.settings.read(text)
        sign = next((sign for mark, sign in _SIGNS.items() if mark in marks), None)
        if sign and not (line.text.startswith(("  ", "│")) or "%|" in text):
            self.landmarks.append(Landmark(position, sign))
            log.course.note_beginning(position)
            self._crashed = self._crashed if sign is Sign.WORK else None
        if log.course.read_counts(line, position):
            self.landmarks.append(Landmark(position, Sign.WORK))
            if (count := log.course.count) and count.at == position and count.done:
                self.landmarks.append(Landmark(position, Sign.STEP))
            elif Mark.LOADING in marks:
                log.course.note_beginning(position)
        self._note_opening(position, text, is_plain=not marks and "%|" not in text)

    def _note_opening(self, position: int, text: str, *, is_plain: bool) -> None:
        """In whatever language a script speaks, it opens with the same words each time."""
        shape = shape_of(text)
        if shape in self._opening:
            if not (self._crashed or self.log.course.has_finished):
                self._opening[shape] = False
            elif self._crashed and self._opening[shape]:
                self.landmarks.append(Landmark(position, Sign.SET_UP))
        elif position <= _OPENING_LINES and is_plain and len(shape) > _SHORTEST_OPENING:
            self._opening[shape] = not (
                self.landmarks and self.landmarks[-1].sign is Sign.TRACEBACK
            )

    def _begin_traceback(
        self, process: _Process, line: Line, position: int, marks: set[Mark]
    ) -> None:
        if not process.wrapped:
            if not process.chained:
                process.survives = Mark.SURVIVED in marks | process.marks
                self.landmarks.append(Landmark(position, Sign.TRACEBACK))
            process.frames = []
        process.wrapped, process.open = False, None
        if Mark.TRACEBACK in marks and not process.survives:
            process.cut = self._event(line, position, "raised", None, process.frames or ())

    def _in_traceback(self, process: _Process, line: Line, position: int, text: str) -> bool:
        """Its source lines quote messages that were never raised."""
        if process.frames is None:
            return False
        if frame := frame_in(text):
            if len(process.frames) == _MOST_FRAMES:
                del process.frames[1]
            process.frames.append(frame)
            if process.cut:
                process.cut.line, process.cut.frames = line, tuple(process.frames)
            return True
        return line.text.startswith((" ", "\t", "│", "╰", "-", "+-")) and not _RAISED.match(text)

    def _add_exception(self, process: _Process, line: Line, position: int, text: str) -> None:
        frames = process.frames or []
        # Python's own report begins at the program's entry, and a handler's at its `try`.
        in_library = frames and "-packages/" in frames[0].path
        uncaught = frames and (not in_library or _ENTRY_POINT.search(frames[0].path))
        event = self._event(
            line,
            position,
            "advisory" if process.survives and frames else "uncaught" if uncaught else "raised",
            match(text, frames),
            frames,
        )
        if process.chained and process.raised:
            process.raised.chain.append(event)
            process.raised.kind = "uncaught" if event.kind == "uncaught" else process.raised.kind
        else:
            self.log.events.append(event)
            process.raised = event
        if event.kind == "uncaught":
            self._crashed = event
        self.log.course.note_crash()
        process.frames, process.cut, process.open = None, None, event
        process.chained = process.wrapped = False

    def _note_progress(
        self, process: _Process, line: Line, position: int, marks: set[Mark]
    ) -> bool:
        course, losses = self.log.course, self.log.losses
        if self._ended or Mark.ERROR in marks:
            return False
        is_summary = line.text.startswith("wandb:")  # which follows a crash too
        if is_summary and self._crashed:
            return False
        if Mark.EVAL_LOSS in marks and not is_summary:
            losses.add_evaluation(line)
        if marks & {Mark.FINISHED, Mark.EXITED, Mark.SAYS_FINISHED}:
            if Mark.FINISHED in marks or self._believes(line, marks):
                course.finished_at = position
                self.landmarks.append(Landmark(position, Sign.FINISH))
                if not course.steps:  # its summary is all that it says of the loss
                    losses.add(line)
        elif losses.add(line) and course.note_step(line, position):
            self.landmarks.append(Landmark(position, Sign.STEP))
            self._crashed, process.frames, process.cut = None, None, None
        else:
            course.read_last_words(line, position, marks)
            return "%|" in line.text
        return not match(line.text)

    def _believes(self, line: Line, marks: set[Mark]) -> bool:
        """A shell script goes on, and exits with 0, after `python train.py` in it has failed."""
        course, crash = self.log.course, self._crashed
        if Mark.EXITED in marks:  # which outweighs a bare word, such as "Killed", in its output
            return not crash or (crash.kind == "message" and not course.has_trained)
        return not crash and course.believes(line)

    def _add_message(
        self, process: _Process, line: Line, position: int, text: str, marks: set[Mark]
    ) -> None:
        signature = match(text)
        if not signature and process.text and not match(process.text):
            wrapped = match(f"{process.text} {text}")
            if wrapped and not (process.open and process.open.is_exception):
                signature, marks = wrapped, marks | process.marks
                line = line._replace(text=f"{process.text} {text}")
        if signature and (rank := _RANK_IN_SUMMARY.match(process.text)):
            line = line._replace(rank=int(rank[1]))
        separate = _NEW_RECORD.match(text) or Mark.ADVISORY in marks
        if separate or (signature and signature.role != "error"):
            process.open = None
        if process.open and len(process.open.more) < _FOLLOWING_LINES:
            process.open.more.append(text)
        if signature or Mark.ERROR in marks:
            # Python puts a warning's text on the next line when it begins with a line break.
            advisory = Mark.ADVISORY in marks or process.text.endswith("Warning:")
            event = self._event(line, position, "advisory" if advisory else "message", signature)
            self.log.events.append(event)
            if event.kind == "message" and event.role != "error":
                self._crashed = self._crashed or event
                self.log.course.note_crash()
            if not (process.open and process.open.is_exception):
                process.open = event
