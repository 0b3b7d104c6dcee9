"""Running the engine once."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from gpuready.base import process
from gpuready.base.errors import EXIT_BLOCKED, EXIT_GPU, UserError
from gpuready.engine import events
from gpuready.engine.checkpoint import Floats
from gpuready.engine.record import Run

Mode = Literal["generate", "replay", "teacher"]
Option = str | float | Sequence[int] | None


class EngineFailed(UserError):
    @staticmethod
    def of(finished: process.Finished) -> EngineFailed:
        code = EXIT_GPU if finished.returncode == EXIT_GPU else EXIT_BLOCKED
        if error := events.error_in(finished.stdout):
            failure = DeviceFull if error.kind == "device-full" else EngineFailed
            return failure(error.cause, error.remedy, code)
        last_words = finished.stderr.strip()[-300:]
        return EngineFailed(f"the engine {finished.ending}: {last_words}".rstrip(": "), None, code)


class DeviceFull(EngineFailed):
    """The GPU has too little free memory."""


@dataclass(frozen=True)
class Result:
    finished: process.Finished
    run: Run
    logits: Floats | None = None  # a row for each position, if they were asked for

    def checked(self) -> Result:
        if not self.finished.ok:
            raise EngineFailed.of(self.finished)
        return self


@dataclass(frozen=True)
class Engine:
    path: Path
    backend: str = "cpu"
    timeout: float | None = None

    def kernel_sets(self) -> list[str]:
        """Those that this CPU can run, best first."""
        return self._version("kernels")

    def backends(self) -> list[str]:
        return self._version("backends")

    def _version(self, field: str) -> list[str]:
        finished = process.run([self.path, "--version"], timeout=self.timeout)
        if not finished.ok:
            raise EngineFailed.of(finished)
        try:
            return list(json.loads(finished.stdout)[field])
        except (ValueError, KeyError) as error:
            raise EngineFailed(f"the engine's --version does not list its {field}") from error

    def run(
        self,
        mode: Mode,
        model: Path,
        ids: Sequence[int],
        options: Mapping[str, Option] | None = None,
        *,
        logits: bool = False,
        on_token: Callable[[int], None] | None = None,
    ) -> Result:
        """`options` are the engine's flags, as in {"expert_slots": 2}. A failure is a result."""
        command = [str(self.path), mode, "--model", str(model), "--backend", self.backend]
        for name, value in (options or {}).items():
            for item in value if isinstance(value, list | tuple) else [value]:
                command += [] if item is None else [f"--{name.replace('_', '-')}", str(item)]

        def on_line(line: str) -> None:
            if on_token and (token := events.token_in(line)) is not None:
                on_token(token)

        with tempfile.TemporaryDirectory(prefix="gpuready-") as scratch:
            file = Path(scratch, "logits.npy")
            command += ["--logits", str(file)] if logits else []
            text = " ".join(map(str, ids))
            env = events.REPORT_ERRORS
            if on_token:
                finished = process.run(command, env=env, stdin=text, on_line=on_line)
            else:
                finished = process.run(command, env=env, stdin=text, timeout=self.timeout)
            try:
                rows = np.load(file) if file.exists() else None
            except (ValueError, EOFError) as error:
                raise EngineFailed(f"the engine's logits cannot be read: {error}") from error
        return Result(finished, events.parse(finished.stdout), rows)
