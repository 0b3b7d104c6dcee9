"""The tool's side of the conversation with a worker."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuready.base import process
from gpuready.base.errors import UserError
from gpuready.workers.protocol import Message

_LAUNCH = Path(__file__).with_name("launch.py")
# We fetch all that a worker needs, so it has no business on the network.
_OFFLINE = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
# A script under torchrun may call the preflight, whose workers must not join its ranks.
_ALONE = dict.fromkeys(("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))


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
        [python, _LAUNCH, worker],
        stdin=json.dumps(request or {}, default=os.fspath),
        timeout=timeout,
        env={**_OFFLINE, **_ALONE, **(env or {})},
    )
    return Reply(worker, parse_messages(finished.stdout), finished)


def call_ranks(
    launcher: Sequence[process.Argument],
    worker: str,
    request: Message,
    *,
    timeout: float | None = None,
    env: Mapping[str, str | None] | None = None,
    supervise: bool = False,
) -> Reply:
    """Like `call`, under a Python or a torchrun. The messages are those of every local rank."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="gpuready-") as mailbox:
        Path(mailbox, "request").write_text(json.dumps(request, default=os.fspath))
        finished = process.run(
            [*launcher, _LAUNCH, worker, mailbox],
            timeout=timeout,
            env={**_OFFLINE, **(env or {})},
            show=supervise,
            forward_signals=supervise,
        )
        answers = [file.read_text() for file in sorted(Path(mailbox).glob("answers-*"))]
    return Reply(worker, parse_messages("\n".join(answers)), finished)


def parse_messages(stdout: str) -> list[Message]:
    """The whole JSON lines. A start-up hook may have printed others, and a crash cuts one short."""
    messages = []
    for line in stdout.split("\n"):
        try:
            messages.append(json.loads(line))
        except ValueError:
            continue
    return [message for message in messages if isinstance(message, dict)]
