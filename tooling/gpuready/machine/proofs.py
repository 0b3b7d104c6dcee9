"""Answers of slow workers, kept until anything that they depend on changes."""

from __future__ import annotations

import contextlib
import json
import os
import platform
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gpuready import workers
from gpuready.base.console import say
from gpuready.base.files import atomic_write, fingerprint, hash_file
from gpuready.base.process import Finished
from gpuready.base.version import __version__
from gpuready.machine.driver import Driver
from gpuready.machine.gpu import Gpu
from gpuready.project import Project
from gpuready.workers import client
from gpuready.workers.protocol import Answer, Request, Worker

if TYPE_CHECKING:
    from gpuready.machine.environment import Environment

# A first import of torch from a cold network disk can take minutes.
WORKER_TIMEOUT = 300
# These change from one command or login to the next. Any other variable may steer a library.
_SHELL_VARIABLES = (
    "_", "PWD", "OLDPWD", "SHLVL", "TERM", "COLUMNS", "LINES", "SSH_", "TMUX", "XDG_SESSION",
)  # fmt: skip


class Proofs:
    def __init__(self, project: Project, environment: Environment):
        self.project, self.environment = project, environment

    @cached_property
    def _software(self) -> str:
        """Of every file that is installed, since one that is damaged changes no version."""
        interpreter = self.environment.interpreter
        sites = {package.metadata.parent for package in self.environment.packages.values()}
        installed = [stamp for site in sorted(sites) for stamp in _stamps(str(site))]
        ours = [hash_file(file) for file in sorted(Path(workers.__file__).parent.rglob("*.py"))]
        return fingerprint(
            __version__, interpreter.executable, interpreter.version, installed, ours
        )

    def file(self, *depends_on: object) -> Path:
        """Where a result is kept while those things, and all the software, stay as they are."""
        return self.project.state("proofs") / fingerprint(self._software, *depends_on)

    def call(
        self,
        worker: Worker[Request, Answer],
        request: Request,
        *,
        depends_on: object,
        env: client.Variables,
        announce: str = "",
    ) -> client.Reply[Answer]:
        """Call a worker in the target interpreter. Only success is kept."""
        # Without a config there is no project, so nothing is left in the working folder.
        has_state = self.project.has_run or self.project.state_in
        file = has_state and self.file(worker.module, request, depends_on)
        if file and file.exists():
            return client.Reply(worker.module, json.loads(file.read_bytes()), Finished(0, "", ""))
        if announce:
            say(announce)
        python = self.environment.interpreter.executable
        reply = client.call(python, worker, request, timeout=WORKER_TIMEOUT, env=env)
        if file and not reply.problem:
            atomic_write(file, json.dumps(reply.answers))
        return reply


def _stamps(folder: str) -> Iterator[tuple[str, int, int]]:
    with contextlib.suppress(OSError):
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if not entry.is_dir(follow_symlinks=False):
                status = entry.stat(follow_symlinks=False)
                yield entry.name, status.st_size, status.st_mtime_ns
            elif entry.name not in ("__pycache__", "include"):
                yield from _stamps(entry.path)


def circumstances(driver: Driver | None = None, gpus: Sequence[Gpu] = ()) -> list[object]:
    """What a worker's result depends on, beside the run and the software."""
    return [
        platform.uname(),
        driver and [driver.version, driver.cuda.version],
        [gpu.uuid for gpu in gpus],
        {name: text for name, text in os.environ.items() if not name.startswith(_SHELL_VARIABLES)},
    ]
