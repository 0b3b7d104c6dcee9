"""The tool's side of the conversation with a worker."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic

from gpuready.base import process
from gpuready.base.errors import UserError
from gpuready.base.lifeline import StopFiles
from gpuready.workers.protocol import CAN_SAVE, STOP, Answer, Error, Request, Worker

if TYPE_CHECKING:
    from gpuready.base.relay import Relay

Variables = Mapping[str, str | None]  # changes to the environment, where None unsets

WITHOUT_GPU: Variables = {"CUDA_VISIBLE_DEVICES": ""}
# Left by a launcher that started us, or by hand. A worker that saw them would wait for other ranks.
ALONE: Variables = dict.fromkeys(
    (
        "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PMI_SIZE", "PMI_RANK",
        "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE",
        "MV2_COMM_WORLD_RANK",
    )
)  # fmt: skip
# We fetch all that a worker needs, so it has no business on the network.
_OFFLINE = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
LAUNCH = Path(__file__).with_name("launch.py")


@dataclass(frozen=True)
class Reply(Generic[Answer]):
    worker: str
    answers: list[Answer]
    finished: process.Finished
    stage: str = "starting"  # the last that it began
    error: Error | None = None

    @property
    def problem(self) -> str | None:
        """Why the worker stopped short, if it did."""
        if self.error:
            return self.error["text"]
        if self.finished.ok and self.answers:
            return None
        last_words = self.finished.stderr.strip().rpartition("\n")[2]
        return f"Python {self.finished.ending}" + (f": {last_words}" if last_words else "")

    def result(self) -> Answer:
        """The last answer of a worker that must have succeeded."""
        if self.problem:
            raise UserError(f"the {self.worker} worker failed: {self.problem}")
        return self.answers[-1]


def call(
    python: process.Argument,
    worker: Worker[Request, Answer],
    request: Request,
    *,
    timeout: float | None,
    env: Variables | None = None,
) -> Reply[Answer]:
    finished = process.run(
        [python, LAUNCH, worker.module],
        stdin=json.dumps(request, default=os.fspath),
        timeout=timeout,
        env={**_OFFLINE, **ALONE, **(env or {})},
    )
    return _reply(worker, finished.stdout, finished)


def call_ranks(
    launcher: Sequence[process.Argument],
    worker: Worker[Request, Answer],
    request: Request,
    *,
    timeout: float | None = None,
    env: Variables | None = None,
    relay: Relay | None = None,
) -> Reply[Answer]:
    """Like `call`, under a Python or a torchrun. The answers are those of every local rank.

    With a `relay` its output is shown and logged, and our signals ask it to stop.
    """
    import tempfile

    with tempfile.TemporaryDirectory(prefix="gpuready-") as mailbox:
        Path(mailbox, "request").write_text(json.dumps(request), encoding="utf-8")
        finished = process.run(
            [*launcher, LAUNCH, worker.module, mailbox],
            timeout=timeout,
            env={**_OFFLINE, **ALONE, **(env or {})},
            show=bool(relay),
            stop_files=StopFiles(Path(mailbox, CAN_SAVE), Path(mailbox, STOP)) if relay else None,
            relay=relay,
        )
        files = sorted(Path(mailbox).glob("answers-*"))
        lines = "\n".join(file.read_text(encoding="utf-8") for file in files)
    return _reply(worker, lines, finished)


def _reply(
    worker: Worker[Request, Answer], lines: str, finished: process.Finished
) -> Reply[Answer]:
    messages = parse_messages(lines)
    answers, stages, errors = (
        [message[kind] for message in messages if kind in message]
        for kind in ("answer", "stage", "error")
    )
    # When one rank meets a known fault, the others only lose their connection to it.
    error = min(errors, key=lambda error: error["code"] is None, default=None)
    return Reply(worker.module, answers, finished, stages[-1] if stages else "starting", error)


def parse_messages(stdout: str) -> list[dict[str, Any]]:
    """The whole JSON lines. A start-up hook may have printed others, and a crash cuts one short."""
    messages = []
    for line in stdout.split("\n"):
        try:
            messages.append(json.loads(line))
        except ValueError:
            continue
    return [message for message in messages if isinstance(message, dict)]
