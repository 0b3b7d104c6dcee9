"""Running a program under the observer, and keeping what was seen until its inputs change."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from gpuready import workers
from gpuready.base.files import atomic_write
from gpuready.machine.proofs import WORKER_TIMEOUT, Proofs, circumstances
from gpuready.observe.sandbox import Sandbox, sandbox
from gpuready.plan.hardware import Hardware
from gpuready.workers import client
from gpuready.workers.messages.observer import VARIABLE, Record, Settings
from gpuready.workers.protocol import Error

TIMEOUT = 2 * WORKER_TIMEOUT
# In the shadow of the working folder, for the outputs that a trainer is told to write elsewhere.
OUTPUTS = ".gpuready-rehearsal"
_SITE = Path(workers.__file__).with_name("observer") / "site"


@dataclass(frozen=True)
class Program:
    """A command that starts the run in one process, from the working folder."""

    command: Sequence[str]
    stdin: str = ""
    files: dict[str, str] = field(default_factory=dict)  # to put beside it, by name
    without: Sequence[str] = ()  # the user's settings that its flags turn off
    result: str = "."  # where it saves the trained model, from its output folder
    has_one_rank: bool = False  # it cannot be shown the run's real world size


class Observation(msgspec.Struct, kw_only=True):
    record: Record
    world_size: int
    writes: list[str]
    sends: list[str]
    refused: list[str]  # downloads
    ending: str | None  # how it ended, unless that was well
    output: str = ""
    inputs: dict[str, tuple[int, int] | None] = {}  # the size and date of each file that it read


@dataclass(frozen=True)
class Observer:
    program: Program
    hardware: Hardware
    proofs: Proofs
    names: list[str]  # of the base model
    shapes: dict[str, tuple[int, ...]]  # of its real weights
    hidden: Collection[Path]
    depends_on: object  # whatever it reads that Python does not open. None if that is unknown.

    def observe(
        self, *, every_layer: bool, alone: bool = False, find: Sequence[str] = ()
    ) -> Observation:
        hardware = self.hardware
        settings: Settings = {
            "scratch": "",
            "stands_in": hardware.is_elsewhere,
            "world_size": 1 if alone or self.program.has_one_rank else hardware.world_size,
            "every_layer": every_layer,
            "names": self.names,
            "shapes": self.shapes,
            "result": self.program.result,
            "find": list(find),
        }
        machine = circumstances(hardware.driver, hardware.gpus)
        file = self.proofs.file(repr(self.program), settings, self.depends_on, Path.cwd(), machine)
        with contextlib.suppress(OSError, msgspec.DecodeError):
            kept = msgspec.json.decode(file.read_bytes(), type=Observation)
            if all(_stamp(name) == stamp for name, stamp in kept.inputs.items()):
                return kept
        python = self.proofs.environment.interpreter
        with sandbox(Path.cwd(), python, hidden=self.hidden) as box:
            seen = self._run(box, settings | {"scratch": str(box.scratch)})
        if self.depends_on is not None and seen.record["stage"] == "the end" and not seen.ending:
            atomic_write(file, msgspec.json.encode(seen))
        return seen

    def _run(self, box: Sandbox, settings: Settings) -> Observation:
        program, ranks = self.program, settings["world_size"]
        (file := box.scratch / "settings.json").write_text(json.dumps(settings), encoding="utf-8")
        (box.shadow / OUTPUTS).mkdir()
        for name, text in program.files.items():
            (box.shadow / name).write_text(text, encoding="utf-8")
        world = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "RANK": "0",
                 "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}  # fmt: skip
        variables = {
            **client.ALONE,
            **(world if ranks > 1 else {}),
            **self.hardware.first(1).variables,
            VARIABLE: str(file),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")])),
        }
        done = box.run(program.command, env=variables, timeout=TIMEOUT, stdin=program.stdin)
        records = (
            msgspec.json.decode(f.read_bytes(), type=Record)
            for f in box.scratch.glob("record-*.json")
        )
        nothing: Record = {"stage": "starting", "reached": [], "substituted": []}
        record = max(records, key=lambda record: len(record["reached"]), default=nothing)
        record["substituted"] = list(dict.fromkeys([*program.without, *record["substituted"]]))
        # One of our own workers reports what it has diagnosed itself.
        for error in (m["error"] for m in client.parse_messages(done.stdout) if "error" in m):
            if isinstance(error, dict) and error.get("code"):
                record["failure"] = {
                    "error": msgspec.convert(error, Error),
                    "message": error["text"],
                    "place": "",
                    "is_ours": False,
                }
        read = [*filter(None, (_outside(box, Path(name)) for name in record.pop("inputs", [])))]
        return Observation(
            record=record,
            world_size=ranks,
            writes=[change for change in box.writes() if OUTPUTS not in change],
            sends=box.sends,
            refused=box.refused,
            ending=None if done.ok else done.ending,
            output="" if done.ok else done.stdout + done.stderr,
            inputs={name: _stamp(name) for name in read},
        )


def _outside(box: Sandbox, file: Path) -> str | None:
    """The user's file that this is, or is the shadow of."""
    if file.is_relative_to(box.shadow):
        return str(Path.cwd() / file.relative_to(box.shadow))
    return None if file.is_relative_to(box.scratch) else str(file)


def _stamp(file: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(file)
        return status.st_size, status.st_mtime_ns
    return None
