"""Exceptions, with their place in the user's own code."""

from __future__ import annotations

import atexit
import linecache
import os
import re
import sys
import traceback
from typing import Any

from gpuready.workers.messages.observer import Failure, Line
from gpuready.workers.observer import script
from gpuready.workers.observer.record import CannotObserve, note, record, wrap
from gpuready.workers.protocol import describe

_HERE = os.path.dirname(__file__)
_LIBRARIES = re.compile(r"-packages.(transformers|trl|peft|accelerate).")
_OF_VALUES = (ValueError, LookupError, ArithmeticError, AssertionError, SystemExit)
_ORDINARY = (StopIteration, StopAsyncIteration, GeneratorExit, KeyboardInterrupt)
_MOST_SWALLOWED = 20
_swallowed: dict[Line | None, Failure] = {}
_latest: list[BaseException] = []
# What the program has been given in place of the real thing: "text", "answers", "predictions".
made_up: set[str] = set()


def failure_of(error: BaseException) -> Failure:
    root = error
    while root.__cause__ and not isinstance(root, CannotObserve):
        root = root.__cause__
    frames = [
        (frame.f_code.co_filename, number)
        for link in dict.fromkeys((error, root))
        for frame, number in traceback.walk_tb(link.__traceback__)
    ]
    theirs = [frame for frame in frames if os.path.dirname(frame[0]) != _HERE] or [("", 0)]
    line = next((frame for frame in reversed(theirs) if script.is_users(frame[0])), None)
    # A dataloader's worker sends its traceback as text.
    for file, number in re.findall(r'File "(.*?)", line (\d+)', str(root)):
        line = (file, int(number)) if script.is_users(file) else line
    said = f"{type(error).__name__}: {error}"
    source = linecache.getline(*line).strip() if line else ""
    return {
        "error": describe(error),
        "message": said if str(root) in said else f"{said}, from {type(root).__name__}: {root}",
        "traceback": _as_printed(error),
        "place": f"{theirs[-1][0].rpartition('-packages' + os.sep)[2]}:{theirs[-1][1]}",
        "line": line,
        "source": source,
        "keywords": script.keywords_at(line) if line else {},
        "stage": record["stage"],
        "is_ours": isinstance(root, CannotObserve) or _is_in_a_hook(root),
        "may_be_chance": _may_be_chance(root, theirs[-1][0], line, source),
    }


def _as_printed(error: BaseException) -> str:
    """Without our hooks, as the real run would print it."""
    link: traceback.TracebackException | None
    link = whole = traceback.TracebackException.from_exception(error)
    while link:
        link.stack[:] = [frame for frame in link.stack if os.path.dirname(frame.filename) != _HERE]
        link = link.__cause__ or link.__context__
    return "".join(whole.format())


def _is_in_a_hook(error: BaseException) -> bool:
    """Unless the hook only passed on a call that its original refuses."""
    *_, (frame, _) = (None, 0), *traceback.walk_tb(error.__traceback__)
    if frame is None or frame.f_globals.get("__package__") != __package__:
        return False
    is_refused = isinstance(error, TypeError) and "argument" in str(error)
    return not (is_refused or frame.f_code.co_name in ("__torch_function__", "_import"))


def _may_be_chance(error: BaseException, file: str, line: Line | None, source: str) -> bool:
    if line is None or _LIBRARIES.search(file):
        return False
    if record["trainings"] and re.match(r"assert |raise |(sys\.)?exit\(", source):
        return True
    if not isinstance(error, _OF_VALUES) and "'NoneType'" not in str(error):
        return False
    if made_up & {"text", "answers"}:
        return True
    # Fewer logs and predictions than the real run's make lists short, but change no key.
    has_logs = re.search(r"log_history|Callback\)", "".join(linecache.getlines(line[0])))
    is_short = isinstance(error, IndexError | ZeroDivisionError | ValueError)
    return is_short and bool(made_up or (record["trainings"] and has_logs))


def _raised(error: BaseException) -> None:
    if isinstance(error, _ORDINARY) or error in _latest:
        return
    _latest[:] = [error]
    here = script.users_line()
    _swallowed[here] = _swallowed.pop(here) if here in _swallowed else failure_of(error)


def report(error: BaseException) -> None:
    """Of one that ends the program."""
    note(failure=failure_of(error))


def install(*, is_script: bool) -> None:
    @wrap(sys, "excepthook")
    def _(show: Any, kind: type, error: BaseException, frames: Any) -> None:
        report(error)
        show(kind, error, frames)

    if is_script:
        script.trace(_raised)
        atexit.register(lambda: note(swallowed=[*_swallowed.values()][-_MOST_SWALLOWED:]))
