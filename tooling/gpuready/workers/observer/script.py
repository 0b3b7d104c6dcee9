"""The user's own code: which frames are its, which lines run, and where it makes each setting."""

from __future__ import annotations

import ast
import atexit
import functools
import linecache
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from gpuready.workers.messages.observer import CELL, Line
from gpuready.workers.observer.record import note, settings

# As the program gave them, before the rehearsal changed any.
values: dict[str, Any] = {}
lines: dict[str, Line] = {}


@functools.cache
def is_users(file: str) -> bool:
    root = settings["root"]
    return root is not None and "-packages" not in file and (file.startswith(root) or CELL in file)


def _frames() -> Iterator[FrameType]:
    """Outwards, without our own."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back


def caller() -> str:
    """The file that called the hook."""
    return next((frame.f_code.co_filename for frame in _frames()), "")


def users_line() -> Line | None:
    found = ((frame.f_code.co_filename, frame.f_lineno) for frame in _frames())
    return next((line for line in found if is_users(line[0])), None)


@functools.cache
def _tree(file: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(file)))


def keywords_at(line: Line) -> dict[str, int]:
    every = (node for node in ast.walk(_tree(line[0])) if isinstance(node, ast.Call))
    calls = (call for call in every if call.lineno <= line[1] <= (call.end_lineno or 0))
    return {word.arg: word.lineno for call in calls for word in call.keywords if word.arg}


def mark(name: str) -> dict[str, Line]:
    """Note the line that makes this thing, and that of each keyword in the call."""
    if (here := users_line()) is None:
        return {}
    found = {keyword: (here[0], line) for keyword, line in keywords_at(here).items()}
    found.pop("model", None)  # which is where it was loaded, not where it is passed on
    lines.update(found := found | {name: here})
    return found


def trace(on_error: Callable[[BaseException], None]) -> None:
    """`on_error` gets each exception that reaches the user's code, caught there or not."""
    ran: dict[str, set[int]] = defaultdict(set)

    def follow(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            ran[frame.f_code.co_filename].add(frame.f_lineno)
        elif event == "exception":
            on_error(argument[1].with_traceback(argument[2]))
        return follow

    sys.settrace(lambda frame, *_: follow if is_users(frame.f_code.co_filename) else None)

    @atexit.register
    def _() -> None:
        sys.settrace(None)
        note(unreached={file: [*_unreached(_tree(file), seen)] for file, seen in ran.items()})


def _unreached(node: ast.AST, ran: set[int]) -> Iterator[tuple[int, int]]:
    for child in ast.iter_child_nodes(node):
        is_docstring = isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant)
        if is_docstring or isinstance(child, ast.Global | ast.Nonlocal | ast.Pass | ast.expr):
            continue
        span = (child.lineno, child.end_lineno or 0) if isinstance(child, ast.stmt) else None
        if span and ran.isdisjoint(range(span[0], span[1] + 1)):
            yield span
        else:
            yield from _unreached(child, ran)
