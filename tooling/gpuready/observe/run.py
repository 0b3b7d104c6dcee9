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
from gpuready.base import process
from gpuready.base.console import say
from gpuready.base.files import atomic_write
from gpuready.machine.proofs import Proofs, circumstances
from gpuready.observe import command, patience
from gpuready.observe.observation import Observation, last_line, read_records, unshadowed
from gpuready.observe.sandbox import Sandbox, sandbox
from gpuready.plan.hardware import Hardware
from gpuready.workers.messages.observer import VARIABLE, Card, Settings, world_variables

# In the shadow of the working folder, for the outputs that a trainer is told to write elsewhere.
OUTPUTS = ".gpuready-rehearsal"
_GRACE = 15  # seconds for a command to end, once it has been told to
_SITE = Path(workers.__file__).with_name("observer") / "site"


@dataclass(frozen=True)
class Program:
    """A command that starts the run in one process, from the working folder."""

    command: Sequence[str]
    stdin: str = ""
    files: dict[str, str] = field(default_factory=dict)  # to put beside it, by name
    without: Sequence[str] = ()  # the user's settings that its flags turn off
    result: str | None = "."  # where it saves the trained model, from its output folder, if known
    # No flag of ours holds it to one process or moves its outputs, and it may run the user's code.
    is_as_typed: bool = False
    has_one_rank: bool = False  # it cannot be shown the run's real world size
    gets_pythonpath: bool = True  # the user's, which our own workers start without


@dataclass(frozen=True)
class Observer:
    program: Program
    hardware: Hardware
    proofs: Proofs
    names: Sequence[str] = ()  # of the base model
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of its real weights
    hidden: Collection[Path] = ()
    title: str = ""  # of what runs, for saying that it does
    depends_on: object = None  # whatever it reads that Python does not open. None is unknown.
    gives_plan: bool = False  # no file has told us the run's settings

    def observe(
        self,
        *,
        every_layer: bool,
        alone: bool = False,
        find: list[str] | int = 0,
        held_out: int = 0,
    ) -> Observation:
        hardware, program = self.hardware, self.program
        is_one = alone or program.is_as_typed or program.has_one_rank
        ranks = 1 if is_one else hardware.world_size
        settings: Settings = {
            "scratch": "",
            "root": None,
            "stands_in": hardware.is_elsewhere,
            "card": _card(hardware) if program.is_as_typed and hardware.is_elsewhere else None,
            "gives_plan": self.gives_plan,
            "every_layer": every_layer,
            "names": list(self.names),
            "shapes": self.shapes,
            "result": program.result,
            "find": find,
            "held_out": held_out,
        }
        machine, file = circumstances(hardware.driver, hardware.gpus), None
        if self.depends_on is not None:
            file = self.proofs.file(
                repr(program), settings, ranks, self.depends_on, Path.cwd(), machine
            )
            with contextlib.suppress(OSError, msgspec.DecodeError):
                kept = msgspec.json.decode(file.read_bytes(), type=Observation)
                if all(_stamp(name) == stamp for name, stamp in kept.inputs.items()):
                    return kept
        if not find:
            how = "as one process" if alone else "on a small copy of the model"
            say(f"Rehearsing the whole run with {self.title}, {how}...")
        with sandbox(Path.cwd(), self.proofs.environment.interpreter, hidden=self.hidden) as box:
            settings["scratch"] = str(box.scratch)
            seen = self._run(box, settings, ranks)
        if file and seen.is_complete:
            atomic_write(file, msgspec.json.encode(seen))
        return seen

    def _run(self, box: Sandbox, settings: Settings, ranks: int) -> Observation:
        program, hardware, words = self.program, self.hardware, self.program.command
        if program.is_as_typed:
            settings["root"] = str(box.root)
            python = self.proofs.environment.interpreter
            words = command.prepare(words, box, python, bool(settings["card"]))
        else:
            hardware = hardware.first(1)
            (box.shadow / OUTPUTS).mkdir()
        for name, text in program.files.items():
            (box.shadow / name).write_text(text, encoding="utf-8")
        (file := box.scratch / "settings.json").write_text(json.dumps(settings), encoding="utf-8")
        inherited = os.environ if program.gets_pythonpath else process.own_path(words[0])
        variables = {
            **(world_variables(ranks, ranks) if ranks > 1 else {}),
            **hardware.variables,
            VARIABLE: str(file),
            "TORCHDYNAMO_DISABLE": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), inherited.get("PYTHONPATH")])),
        }

        def has_trained() -> bool:
            return any(b'"losses"' in f.read_bytes() for f in box.scratch.glob("record-*.json"))

        with patience.watching(has_trained) as ended:
            limit = patience.MOST_SECONDS + _GRACE
            done = box.run(words, env=variables, timeout=limit, stdin=program.stdin)
        record = read_records(box, done)
        record["substituted"] = list(dict.fromkeys([*program.without, *record["substituted"]]))
        read = [name for name in record.pop("inputs") if not name.startswith(str(box.scratch))]
        launched = (t["values"].get("launched", {}) for t in record["trainings"])
        return Observation(
            record=record,
            world_size=max(
                [ranks, *(it.get("processes", 1) * it.get("nodes", 1) for it in launched)]
            ),
            writes=[change for change in box.writes() if OUTPUTS not in change],
            sends=box.sends,
            refused=box.refused,
            ending=next(iter(ended), None if done.ok else done.ending),
            last_line=last_line(box) if ended else None,
            output=unshadowed(done.stdout + done.stderr, box),
            inputs={name: _stamp(name) for name in read},
        )


def _card(hardware: Hardware) -> Card:
    gpu = hardware.gpus[0]
    return {
        "name": f"NVIDIA {gpu.name}",
        "capability": gpu.capability or (0, 0),
        "memory": gpu.total or 0,
        "count": len(hardware.gpus),
    }


def _stamp(file: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(file)
        return status.st_size, status.st_mtime_ns
    return None
