"""The files to which a run's processes send their output, as in `python train.py > train.log`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gpuready.base.commands import short_path
from gpuready.base.process_tree import Member
from gpuready.base.system import file_behind
from gpuready.findings.logs.log import Log, read_log
from gpuready.findings.logs.progress import Progress

_MOST_BYTES = 1 << 20  # that are read of one file at a time, from its end


@dataclass
class _File:
    path: Path
    start: int  # what lies before this is an earlier run's
    position: int
    has_errors: bool = False  # stderr goes there, so it is no file of data
    progress: Progress = field(default_factory=Progress)


class Redirected:
    def __init__(self, own_log: Path):
        self._own_log = own_log.resolve()
        self._files: dict[Path, _File] = {}

    @property
    def progress(self) -> list[Progress]:
        return [file.progress for file in self._files.values()]

    def follow(self, members: Iterable[Member]) -> None:
        """Look for new files, which only Linux shows, and read what was added to each."""
        for member in members:
            for descriptor in (1, 2):
                with contextlib.suppress(OSError):
                    self._add(member.process.pid, descriptor)
        for file in self._files.values():
            with contextlib.suppress(OSError), file.path.open("rb") as opened:
                size = opened.seek(0, os.SEEK_END)
                if size < file.position:  # it was begun again
                    file.start = file.position = 0
                opened.seek(max(file.position, size - _MOST_BYTES))
                file.progress.feed(opened.read(_MOST_BYTES))
                file.position = opened.tell()

    def _add(self, pid: int, descriptor: int) -> None:
        if not (found := file_behind(pid, descriptor)) or found[0] == self._own_log:
            return
        path, appends = found
        if path not in self._files:
            start = path.stat().st_size if appends else 0
            self._files[path] = _File(path, start, start)
        self._files[path].has_errors |= descriptor == 2

    def logs(self, *, in_doubt: bool) -> Iterator[Log]:
        """Those that show training, and `in_doubt` those that may show why there was none."""
        for file in self._files.values():
            if file.progress.steps or (in_doubt and file.has_errors):
                with contextlib.suppress(OSError), file.path.open("rb") as opened:
                    first = 1 + sum(
                        opened.read(min(_MOST_BYTES, file.start - at)).count(b"\n")
                        for at in range(0, file.start, _MOST_BYTES)
                    )
                    yield read_log(opened, short_path(file.path), first_line=first)
