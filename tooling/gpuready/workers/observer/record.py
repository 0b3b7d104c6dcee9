"""The observer's settings, and its record, which is on disk at every moment."""

from __future__ import annotations

import functools
import json
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from gpuready.workers.messages.observer import VARIABLE, Failure, Record, Settings, Stage
from gpuready.workers.protocol import describe

settings: Settings = json.loads(Path(os.environ[VARIABLE]).read_bytes())
record: Record = {"stage": "starting", "reached": [], "substituted": []}


class CannotObserve(Exception):
    """The rehearsal cannot go on, and the user's program is not at fault."""


def note(**fields: Any) -> None:
    record.update(cast(Record, fields))
    file = Path(settings["scratch"], f"record-{os.getpid()}.json")
    file.with_suffix(".new").write_text(json.dumps(record), encoding="utf-8")
    file.with_suffix(".new").replace(file)


def begin(stage: Stage) -> None:
    """The stage before it has then ended well."""
    note(stage=stage, reached=list(dict.fromkeys([*record["reached"], record["stage"]])))


def do_without(*names: str) -> None:
    note(substituted=list(dict.fromkeys([*record["substituted"], *names])))


def failure_of(error: BaseException) -> Failure:
    root = error
    while root.__cause__ and not isinstance(root, CannotObserve):
        root = root.__cause__
    frames = traceback.extract_tb(root.__traceback__)
    file, line = (frames[-1].filename, frames[-1].lineno) if frames else ("", 0)
    said = f"{type(error).__name__}: {error}"
    return {
        "error": describe(error),
        "message": said if str(root) in said else f"{said}, from {type(root).__name__}: {root}",
        "place": f"{file.rpartition('-packages' + os.sep)[2]}:{line}",
        "is_ours": isinstance(root, CannotObserve) or Path(file).parent == Path(__file__).parent,
    }


def finish() -> None:
    """End the program here, as it has done all that was asked."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function or a method by one that gets the original as its first argument."""
    original = getattr(owner, name)

    def replace(hook: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        setattr(owner, name, hooked)

    return replace
