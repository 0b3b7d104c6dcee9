"""Ending a command that hangs, or that takes too long."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import psutil

MOST_SECONDS, MOST_IDLE_SECONDS = 600, 60
MOST_SECONDS_TO_START = 240  # of CPU time, after which a script that has not trained is ended
_WORK = 0.2  # CPU seconds that count as a sign of life


@contextlib.contextmanager
def watching(has_trained: Callable[[], bool]) -> Iterator[list[str]]:
    """Over the processes that we start meanwhile. Gives the reason, if they were ended."""
    reasons: list[str] = []
    over, others = threading.Event(), set(psutil.Process().children(recursive=True))

    def watch() -> None:
        spent: dict[psutil.Process, float] = {}
        start = alive_at = time.monotonic()
        then = 0.0
        while not over.wait(0.5):
            ours = set(psutil.Process().children(recursive=True)) - others
            for process in ours:
                with contextlib.suppress(psutil.Error):
                    spent[process] = sum(process.cpu_times()[:2])
            if (total := sum(spent.values())) > then + _WORK:
                then, alive_at = total, time.monotonic()
            if time.monotonic() - alive_at > MOST_IDLE_SECONDS:
                reasons.append(f"did nothing for {MOST_IDLE_SECONDS} seconds")
            elif time.monotonic() - start > MOST_SECONDS:
                reasons.append(f"was still running after {MOST_SECONDS} seconds")
            elif total > MOST_SECONDS_TO_START and not has_trained():
                reasons.append(f"had not begun to train after {MOST_SECONDS_TO_START} CPU seconds")
            if reasons:
                _end(ours)
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield reasons
    finally:
        over.set()


def _end(processes: set[psutil.Process]) -> None:
    """The youngest first, each with time to say where it was."""
    for process in sorted(processes, key=lambda process: process.pid, reverse=True):
        with contextlib.suppress(psutil.Error):
            process.terminate()
            time.sleep(0.1)
