"""Ending a child process when gpuready ends, even if gpuready is killed."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpuready.base.system import is_windows

# `read` returns when our end of the pipe closes, which the kernel sees to however we die.
WATCHER = 'trap "" TERM; read _; if [ -e "$2" ]; then : > "$3"; else kill -s TERM -- "$1"; fi'


class StopFiles(NamedTuple):
    """A way to stop a run without a signal, since torchrun kills its ranks 30 s after one."""

    can_save: Path  # the program creates this once it has work to save
    stop: Path  # from then on, we create this to ask it to save and stop


@contextlib.contextmanager
def lifeline(
    pid: int, *, whole_group: bool, files: StopFiles | None = None
) -> Iterator[Callable[[], None]]:
    """The child is asked to stop when we die, or when the function that this yields is called."""
    if is_windows():
        yield lambda: None
        return
    with subprocess.Popen(
        ["/bin/sh", "-c", WATCHER, "sh", str(-pid if whole_group else pid), *(files or ())],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of reach of what ends our own group
    ) as watcher:
        assert watcher.stdin is not None
        try:
            yield watcher.stdin.close
        finally:
            watcher.kill()
