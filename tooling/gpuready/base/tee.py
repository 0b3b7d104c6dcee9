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


def copy(source: int, screen: int, keep: Callable[[bytes], object]) -> None:
    """Until the program closes its end. A screen that has gone does not stop it."""
    with contextlib.suppress(OSError):  # which is how a terminal's end shows
        while data := os.read(source, 1 << 16):
            keep(data)
            write(screen, data)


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
        threading.Thread(target=copy, args=(source, screen, lambda d: write(log, d))).start()


if __name__ == "__main__":
    _stand_by(*map(int, sys.argv[1:]))
