"""The tool's side of the conversation with a worker."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpuready import process
from gpuready.errors import UserError
from gpuready.workers.protocol import Message

_FOLDER = Path(__file__).parent
_NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Reply:
    worker: str
    messages: list[Message]
    finished: process.Finished

    @property
    def failure(self) -> str | None:
        """Why the worker stopped short, if it did."""
        if self.finished.ok and self.messages:
            return None
        last_words = self.finished.stderr.strip().rpartition("\n")[2]
        return self.finished.ending + (f": {last_words}" if last_words else "")

    def result(self) -> Message:
        """The last message of a worker that must have succeeded."""
        if self.failure:
            raise UserError(f"the {self.worker} worker {self.failure}")
        return self.messages[-1]


def call(
    python: process.Argument,
    worker: str,
    request: Message | None = None,
    *,
    timeout: float | None,
    env: Mapping[str, str | None] | None = None,
) -> Reply:
    """Run `handle(request)` of the module `gpuready.workers.<worker>` in that interpreter."""
    finished = process.run(
        [python, "-c", (_FOLDER / "launch.py").read_text(), _FOLDER.parent, worker],
        stdin=json.dumps(request or {}, default=os.fspath),
        timeout=timeout,
        env={**_NO_TELEMETRY, **(env or {})},
    )
    return Reply(worker, parse_messages(finished.stdout), finished)


def parse_messages(stdout: str) -> list[Message]:
    """The whole JSON lines. A start-up hook may have printed others, and a crash cuts one short."""
    messages = []
    for line in stdout.split("\n"):
        try:
            messages.append(json.loads(line))
        except ValueError:
            continue
    return [message for message in messages if isinstance(message, dict)]
