"""A log of a running program's output, which also goes on to the screen."""

from __future__ import annotations

import contextlib
import io
import os
import platform
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from gpuready.base import system, tee
from gpuready.base.console import printable, say
from gpuready.base.redaction import redact

_TAIL_BYTES = 1 << 20
_QUIET_SECONDS, _LINGER_SECONDS = 0.5, 5


class Relay:
    """Appends to `path`. A log that cannot be written costs only itself, and its tail is kept."""

    def __init__(
        self,
        path: Path,
        task: str,
        about: str,
        *,
        to_stderr: bool = True,
        opener: Callable[[Path], tuple[Path, BinaryIO]] = lambda path: (path, path.open("ab", 0)),
    ):
        self.path, self._task, self.to_stderr = path, task, to_stderr
        self.listener: Callable[[bytes], None] | None = None  # hears the program's output
        self._screen = {number: tee.Screen(number) for number in (1, 2)}
        self.output_at = time.monotonic()
        self._lock = threading.RLock()
        self._tail: deque[bytes] = deque()
        self._tail_size, self._whole = 0, True
        self._sources: list[int] = []
        self._screens: tuple[int, ...] = ()
        self._standbys: list[subprocess.Popen[bytes] | None] = []
        self._threads: list[threading.Thread] = []
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.path, self._file = opener(path)
        except OSError as error:
            say(f"warning: cannot write {path}: {error.strerror}; going on without a log")
            self._file, self._whole = open(os.devnull, "wb", 0), False  # noqa: SIM115
        self._ends = b"" if self._file.seekable() and self._file.tell() else b"\n"
        self.begin(about)

    def begin(self, about: str) -> None:
        """What follows is diagnosed as a run of its own."""
        self._add_line(f"gpuready {self._task} on {platform.node()}: {about}")

    def __enter__(self) -> Relay:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._file.close()

    def note(self, message: str, code: str | None = None, *, show: bool = True) -> None:
        """A line of our own, for the log and for whoever diagnoses it later."""
        message = f"[{code}] {message}" if code else message
        self._add_line(line := f"gpuready {self._task}: {message}")
        if show:
            self.show(line)

    def show(self, message: str) -> None:
        """As `say`, but a screen that has gone or is stuck does not hold us up."""
        text = printable(redact(message)) + "\n"
        self._screen[2].write(text.encode(sys.stderr.encoding, "backslashreplace"))

    def flush_to_disk(self) -> None:
        with contextlib.suppress(OSError):
            os.fsync(self._file.fileno())

    def read(self) -> BinaryIO:
        if self._whole and self.path.is_file():
            return self.path.open("rb")
        with self._lock:
            return io.BytesIO(b"".join(self._tail))

    @contextlib.contextmanager
    def channels(self) -> Iterator[tuple[int, int]]:
        """A stdout and a stderr for one program, to be closed once it has its own copies."""
        sys.stdout.flush()
        together = self.to_stderr or os.path.sameopenfile(1, 2)  # one channel keeps their order
        screens = (2,) if together else (1, 2)
        self._sources, ends = map(list, zip(*map(system.channel_to, screens), strict=True))
        self._screens, self._threads = screens, []
        self._standbys.append(_start_standby(self._file.fileno(), self._sources, screens))
        for source, screen in zip(self._sources, screens, strict=True):
            arguments = (source, self._screen[screen], self._keep)
            thread = threading.Thread(target=tee.copy, args=arguments, daemon=True)
            thread.start()
            self._threads.append(thread)
        try:
            yield ends[0], ends[-1]
        finally:
            for end in ends:
                os.close(end)

    def resize(self) -> None:
        for source, screen in zip(self._sources, self._screens, strict=True):
            system.copy_window_size(screen, source)

    def drain(self) -> None:
        """After the program's end. What it left running may hold the channels open for ever."""
        deadline = time.monotonic() + _LINGER_SECONDS
        for thread in self._threads:
            while thread.is_alive() and (time.monotonic() < deadline or self.is_held_up()):
                before = self.output_at
                thread.join(_QUIET_SECONDS)
                if self.output_at == before and not self.is_held_up():
                    break
        if not any(thread.is_alive() for thread in self._threads):
            if self._standbys and (standby := self._standbys.pop()):
                standby.kill()
                standby.communicate()
            for source in self._sources:
                os.close(source)
            self._sources, self._screens = [], ()

    def is_held_up(self) -> bool:
        """Whether the reader of a pipe has fallen behind, so that the program has to wait."""
        return any(system.would_block(n) and not os.isatty(n) for n in self._screens)

    def _add_line(self, line: str) -> None:
        with self._lock:
            start = b"" if self._ends == b"\n" else b"\n"
            text = " ".join(redact(line).splitlines())
            self._store(start + text.encode(errors="replace") + b"\n")

    def _keep(self, data: bytes) -> None:
        self.output_at = time.monotonic()
        self._store(data)
        # No fault of a listener's may stop the copying, or the program would block.
        with self._lock, contextlib.suppress(Exception):
            if self.listener:
                self.listener(data)

    def _store(self, data: bytes) -> None:
        with self._lock:
            self._whole &= not self._file.closed and tee.write(self._file.fileno(), data)
            self._ends = data[-1:]
            self._tail.append(data)
            self._tail_size += len(data)
            while self._tail_size > _TAIL_BYTES:
                self._tail_size -= len(self._tail.popleft())


def _start_standby(
    log: int, sources: list[int], screens: tuple[int, ...]
) -> subprocess.Popen[bytes] | None:
    try:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", tee.__file__, *map(str, (log, *sources))],
            stdin=subprocess.PIPE,
            stdout=None if 1 in screens else subprocess.DEVNULL,
            pass_fds=(log, *sources),
            start_new_session=True,
        )
    except (OSError, ValueError, AssertionError):  # Windows cannot hand descriptors over
        return None
