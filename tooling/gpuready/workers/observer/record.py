"""The observer's settings, and its record, which is on disk at every moment."""

from __future__ import annotations

import functools
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from gpuready.workers.messages.observer import VARIABLE, Record, Settings, Stage, Training

settings: Settings = json.loads(Path(os.environ[VARIABLE]).read_bytes())
record: Record = {"stage": "starting", "reached": [], "substituted": [], "trainings": []}
STARTED = os.stat(os.environ[VARIABLE]).st_mtime
_PROCESS = os.getpid()
_FILE = Path(settings["scratch"], f"record-{time.time_ns()}-{_PROCESS}.json")


class CannotObserve(Exception):
    """The rehearsal cannot go on, and the user's program is not at fault."""


def note(**fields: Any) -> None:
    record.update(cast(Record, fields))
    if os.getpid() == _PROCESS:  # and not a dataloader's fork
        _FILE.with_suffix(".new").write_text(json.dumps(record, default=str), encoding="utf-8")
        _FILE.with_suffix(".new").replace(_FILE)


def note_training(**fields: Any) -> None:
    """Of the one that began last."""
    record["trainings"][-1].update(cast(Training, fields))
    note()


def begin(stage: Stage) -> None:
    """The stage before it has then ended well."""
    note(stage=stage, reached=list(dict.fromkeys([*record["reached"], record["stage"]])))


def do_without(*names: str) -> None:
    if not set(names) <= set(record["substituted"]):
        note(substituted=list(dict.fromkeys([*record["substituted"], *names])))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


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
