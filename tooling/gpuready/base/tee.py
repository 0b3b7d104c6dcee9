"""Copying a program's output to ours and to a log.

Run as a script, this stands by and takes over if the process that was copying dies: the program
would otherwise get SIGPIPE. So it imports nothing of ours.
"""

from __future__ import annotations

import contextlib
import os
import select
import sys
import threading
from collections.abc import Callable

_PATIENCE_SECONDS = 5


class Screen:
    """A terminal that takes no more, as when ssh has lost its connection, is not waited for."""

    def __init__(self, descriptor: int):
        self._descriptor = descriptor
        self._writer: threading.Thread | None = None

    def write(self, data: bytes) -> None:
        if not os.isatty(self._descriptor):
            write(self._descriptor, data)
        elif not (self._writer and self._writer.is_alive()):
            writer = threading.Thread(target=write, args=(self._descriptor, data), daemon=True)
            writer.start()
            writer.join(_PATIENCE_SECONDS)
            self._writer = writer


def copy(source: int, screen: Screen, keep: Callable[[bytes], object]) -> None:
    """Until the program closes its end. A screen that has gone does not stop it."""
    with contextlib.suppress(OSError):  # which is how a terminal's end shows
        while data := os.read(source, 1 << 16):
            keep(data)
            screen.write(data)


def write(file: int, data: bytes) -> bool:
    while data:
        try:
            data = data[os.write(file, data) :]
        except BlockingIOError:  # another program left it non-blocking
            select.select([], [file], [])
        except OSError:
            return False
    return True


def _stand_by(log: int, *sources: int) -> None:
    sys.stdin.buffer.read()  # ends when the other process has let go, or died
    # The last one is stderr's, or that of both streams.
    for screen, source in zip((2, 1), reversed(sources), strict=False):
        arguments = (source, Screen(screen), lambda data: write(log, data))
        threading.Thread(target=copy, args=arguments).start()


if __name__ == "__main__":
    _stand_by(*map(int, sys.argv[1:]))
