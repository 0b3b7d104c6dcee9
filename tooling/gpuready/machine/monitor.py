"""Readings of the GPUs over time, taken by a process of its own because NVML can hang."""

from __future__ import annotations

import contextlib
import json
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from gpuready.base import process
from gpuready.workers import client
from gpuready.workers.messages.monitor import MONITOR, MonitorRequest, Sample


class _Stopped(Exception):
    pass


class Monitor:
    """Within its `with` block, calls `on_sample` from another thread, at once and each interval.

    On a machine without NVML it never does.
    """

    def __init__(self, interval: float, on_sample: Callable[[Sample], None]):
        self._interval, self._on_sample = interval, on_sample
        self._changed = threading.Condition()
        self._count, self._ended = 0, False

    def __enter__(self) -> Monitor:
        threading.Thread(target=self._run, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def wait_for_sample(self, timeout: float) -> bool:
        """Wait for the next one. The first shows that Xid errors are being listened for."""
        with self._changed:
            seen = self._count
            self._changed.wait_for(lambda: self._count > seen or self._ended, timeout)
            return self._count > seen

    def _run(self) -> None:
        request: MonitorRequest = {"interval": self._interval}
        launch = Path(client.__file__).with_name("launch.py")
        try:
            with contextlib.suppress(_Stopped):
                command = [sys.executable, str(launch), MONITOR.module]
                process.run(command, stdin=json.dumps(request), on_line=self._receive)
        finally:
            self._end()

    def _receive(self, line: str) -> None:
        with self._changed:
            if self._ended:
                raise _Stopped  # which makes `process.run` end the worker
            for message in client.parse_messages(line):
                if "answer" in message:
                    self._on_sample(message["answer"])
                    self._count += 1
            self._changed.notify_all()

    def _end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()
