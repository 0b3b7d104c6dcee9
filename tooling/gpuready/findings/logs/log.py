"""One log, read into the errors that it holds and how far the run got."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import BinaryIO, Literal

from gpuready.findings.codes import CODES
from gpuready.findings.logs.excerpts import excerpts
from gpuready.findings.logs.lines import Line, lines_of
from gpuready.findings.logs.losses import Losses
from gpuready.findings.logs.marks import Mark, marks_in
from gpuready.findings.signatures import UNKNOWN, Signature, match
from gpuready.findings.signatures.frames import Frame, frame_in

_FOLLOWING_LINES = 8  # that may still belong to a message
_MOST_FRAMES = 200
_BOX = " │┃║"
_NAME = r"(?:[\w]{1,60}\.){0,9}[A-Z_]\w{0,60}"
_RAISED = re.compile(rf"{_NAME}(?:Error|Exception|Interrupt|Failed)(?::|$)|(?:Exception|Error): ")
_ANY_RAISED = re.compile(rf"{_NAME}(?:: |:?$)")  # where a traceback says that one comes next
_FRAME = re.compile(r"File [\"~/]|Cell In|\S{1,300}\.py:\d{1,9} in ")
_LIBRARY_FRAME = re.compile(r"-packages/(?!.{0,200}(?:__main__|/cli/|/launcher|/run\.py))")
_NEW_RECORD = re.compile(r"[\[{]|[EWI]\d{4} |wandb:|s(?:run|lurmstepd)|frame #")
_SOURCE_COLUMN = re.compile(r"  [\w.]{1,60}\.py:\d{1,9}$")  # which rich's logging adds
_BAR = re.compile(r"(?:\| {0,3}|(?:step|iter) {1,9})(\d{1,9}) ?/ ?(\d{1,9})\b", re.I)
_HOST = re.compile(r"host +: (\S+)|^([\w.-]{1,99}):\d{1,9}:\d{1,9} \[")


@dataclass(eq=False)
class Event:
    """An exception, or another line that a signature knows or that looks like an error."""

    source: str
    line: Line
    position: int
    # `uncaught` ended its process. `raised` may have been printed by code that went on.
    kind: Literal["uncaught", "raised", "message", "advisory"]
    signature: Signature | None
    steps_before: int
    frames: tuple[Frame, ...] = ()
    more: list[str] = field(default_factory=list)  # the lines after it
    chain: list[Event] = field(default_factory=list)  # the exceptions that it led to

    @property
    def code(self) -> str:
        return self.signature.code if self.signature else UNKNOWN

    @property
    def role(self) -> str:
        return self.signature.role if self.signature else "error"

    @property
    def broad(self) -> bool:
        return bool(self.signature and self.signature.broad)

    @property
    def is_exception(self) -> bool:
        return self.kind in ("uncaught", "raised")

    @property
    def text(self) -> str:
        return " ".join(" ".join([self.line.text.strip(_BOX), *self.more]).split())


@dataclass
class Log:
    source: str
    events: list[Event] = field(default_factory=list)
    losses: Losses = field(default_factory=Losses)
    hosts: set[str] = field(default_factory=set)
    last: Line | None = None
    steps: int = 0  # the logged steps among the lines that were read
    bar: tuple[int, int] | None = None  # the last that showed how far it had got
    # Positions of the last line of each kind, or 0.
    stepped_at: int = 0
    finished_at: int = 0
    saved_at: int = 0
    bar_at: int = 0


@dataclass
class _Process:
    """What one rank is in the middle of printing."""

    frames: list[str] | None = None  # in a traceback
    survives: bool = False
    text: str = ""  # its previous line
    marks: set[Mark] = field(default_factory=set)
    open: Event | None = None  # a message that may go on
    raised: Event | None = None  # the first of its latest chain
    chained: bool = False


def read_log(file: BinaryIO, source: str, rank: int | None = None, *, first_line: int = 1) -> Log:
    reader = _Reader(Log(source))
    for position, line in enumerate(lines_of(excerpts(file, first_line), rank), 1):
        reader.read(line, position)
    for event in reader.log.events:
        for link in (event, *event.chain):
            _match_whole_message(link)
    return reader.log


def _match_whole_message(event: Event) -> None:
    """A message may go on below, or be wrapped there, even in the middle of a word."""
    if event.is_exception and event.more and event.code == UNKNOWN:
        glued = event.line.text + "".join(event.more)
        found = match(f"{event.text}\n{glued}", event.frames)
        if found and (not event.signature or found.code != UNKNOWN):
            event.signature = found


class _Reader:
    def __init__(self, log: Log):
        self.log = log
        self._ended = False  # by a verdict, whatever the run says as it winds down
        self._in_hook = False  # what `watch --on-exit` prints says nothing of the run
        self._processes: dict[int | None, _Process] = {}

    def read(self, line: Line, position: int) -> None:
        if line.after_gap:
            self._processes.clear()
        process = self._processes.setdefault(line.rank, _Process())
        text = _SOURCE_COLUMN.sub("", line.text.strip(_BOX)).rstrip()
        marks = marks_in(text)
        self._in_hook = Mark.HOOK in marks or (self._in_hook and Mark.START not in marks)
        if self._in_hook:
            return
        self.log.last = line
        if Mark.START in marks:
            self.log, self._processes = Log(self.log.source, last=line), {}
            self._ended = False
            self.log.hosts.add(text.split()[3].removesuffix(":"))
            return
        if Mark.HOST in marks and (host := _HOST.search(text)):
            self.log.hosts.add(host[host.lastindex or 0])
        process.chained |= Mark.CHAINED in marks
        if process.frames is None and re.fullmatch(r'File "[^"]+", line \d+', text):
            process.frames = []  # a SyntaxError has no heading
        if Mark.TRACEBACK in marks:
            if not process.chained:
                process.survives = Mark.SURVIVED in marks | process.marks
            process.frames, process.open = [], None
        elif Mark.VERDICT in marks:
            code, _, meaning = text.partition("[")[2].partition("] ")
            verdict = Signature(code, meaning, (), role="fatal", unless=("gpu.unhealthy",))
            event = Event(self.log.source, line, position, "uncaught", verdict, self.log.steps)
            if code in CODES:
                self.log.events.append(event)
                self._ended = True
        elif self._in_traceback(process, line, text) or Mark.CHAINED in marks:
            process.open = None
        elif _RAISED.match(text) or (process.frames and _ANY_RAISED.match(text)):
            self._add_exception(process, line, position, text)
        elif self._note_progress(line, position, marks):
            process.open = None
        else:
            self._add_message(process, line, position, text, marks)
        process.text, process.marks = text, marks

    def _in_traceback(self, process: _Process, line: Line, text: str) -> bool:
        """Its source lines quote messages that were never raised."""
        if process.frames is None:
            return False
        if _FRAME.match(text):
            if len(process.frames) == _MOST_FRAMES:
                del process.frames[1]
            process.frames.append(text)
            return True
        return line.text.startswith((" ", "\t", "│", "╰", "-")) and not _RAISED.match(text)

    def _add_exception(self, process: _Process, line: Line, position: int, text: str) -> None:
        frames = process.frames or []
        # Python's own report begins at the program's entry, and a handler's at its `try`.
        uncaught = bool(frames) and not _LIBRARY_FRAME.search(frames[0])
        joined = tuple(filter(None, map(frame_in, frames)))
        event = Event(
            self.log.source,
            line,
            position,
            "advisory" if process.survives and frames else "uncaught" if uncaught else "raised",
            match(text, joined),
            self.log.steps,
            joined,
        )
        if process.chained and process.raised:
            process.raised.chain.append(event)
            process.raised.kind = "uncaught" if event.kind == "uncaught" else process.raised.kind
        else:
            self.log.events.append(event)
            process.raised = event
        process.frames, process.open, process.chained = None, event, False

    def _note_progress(self, line: Line, position: int, marks: set[Mark]) -> bool:
        log = self.log
        if bar := _BAR.search(line.whole):
            log.bar, log.bar_at = (int(bar[1]), int(bar[2])), position
        if self._ended or Mark.ERROR in marks or line.text.startswith("wandb:"):
            return False
        if Mark.EVAL_LOSS in marks:
            log.losses.add_evaluation(line)
        if Mark.FINISHED in marks:
            if line.text.startswith("gpuready watch: ") and self._has_crashed():
                return True  # a script exits with 0 after `python train.py | tee log` has failed
            log.finished_at = position
            if not log.steps:  # its summary is all that it says of the loss
                log.losses.add(line)
        elif log.losses.add(line):
            log.steps, log.stepped_at = log.steps + 1, position
        else:
            log.saved_at = position if Mark.SAVED in marks else log.saved_at
            return "%|" in line.text
        return not match(line.text)

    def _has_crashed(self) -> bool:
        went_on = max(self.log.stepped_at, self.log.finished_at)
        return any(e.kind == "uncaught" and e.position > went_on for e in self.log.events)

    def _add_message(
        self, process: _Process, line: Line, position: int, text: str, marks: set[Mark]
    ) -> None:
        signature = match(text)
        if not signature and process.text and not match(process.text):
            wrapped = match(f"{process.text} {text}")
            if wrapped and not (process.open and process.open.is_exception):
                signature, marks = wrapped, marks | process.marks
                line = line._replace(text=f"{process.text} {text}")
        separate = _NEW_RECORD.match(text) or Mark.ADVISORY in marks
        if separate or (signature and signature.role != "error"):
            process.open = None
        if process.open and len(process.open.more) < _FOLLOWING_LINES:
            process.open.more.append(text)
        if signature or Mark.ERROR in marks:
            # Python puts a warning's text on the next line when it begins with a line break.
            advisory = Mark.ADVISORY in marks or process.text.endswith("Warning:")
            kind: Literal["advisory", "message"] = "advisory" if advisory else "message"
            event = Event(self.log.source, line, position, kind, signature, self.log.steps)
            self.log.events.append(event)
            if not (process.open and process.open.is_exception):
                process.open = event
