"""Choosing the target: the interpreter that has torch, and that the run will use."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gpuready.base import system
from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write
from gpuready.machine.interpreter import Interpreter, PythonTooOld, read_interpreter
from gpuready.project import STATE_FOLDER, Project

_RECORD_VERSION = 1


class _Candidate(NamedTuple):
    python: str
    reason: str
    must_have_torch: bool = True


@dataclass(frozen=True)
class Target:
    interpreter: Interpreter
    reason: str
    others: tuple[str, ...] = ()  # other candidates that seem to have torch
    is_default: bool = False  # a command without --python is sure to choose it too

    @property
    def python(self) -> Path:
        return self.interpreter.executable

    def describe(self) -> str:
        return f"Python: {self.which}"

    @property
    def which(self) -> str:
        others = f"; not chosen: {', '.join(self.others)}" if self.others else ""
        return f"{short_path(self.python)} ({self.reason}){others}"

    def to_json(self) -> dict[str, Any]:
        return {"path": str(self.python), "reason": self.reason, "others": list(self.others)}


def choose_target(
    project: Project,
    python: str | None = None,
    *,
    prefer_own: bool = False,
    program: str | None = None,
) -> Target:
    """The first candidate that qualifies.

    `prefer_own` is for scripts that a user runs directly. `program` is the trainer's command.
    """
    candidates = list(_candidates(project, python, prefer_own, program))
    for position, candidate in enumerate(candidates):
        if interpreter := _qualify(candidate):
            others = {
                short_path(other.python)
                for other in candidates[position + 1 :]
                if Path(other.python).parent.parent != interpreter.prefix and _shows_torch(other)
            }
            first = next(_candidates(project, None, False, program), None)
            is_default = bool(
                first
                and Path(first.python) == interpreter.executable
                and (interpreter.torch or not first.must_have_torch)
            )
            return Target(interpreter, candidate.reason, tuple(sorted(others)), is_default)
    raise UserError("found no Python environment that has torch", project.command("setup"))


def _record_name(program: str | None) -> str:
    return f"setup-{Path(program).name}.json" if program else "setup.json"


def read_setup_record(project: Project, program: str | None = None) -> dict[str, Any]:
    """What `setup` last made or adopted for that trainer's program; empty if it has not."""
    # A project that has become read-only still holds the record from before.
    for folder in (project.state_folder, project.root / STATE_FOLDER):
        with contextlib.suppress(OSError, ValueError):
            record = json.loads((folder / _record_name(program)).read_text(encoding="utf-8"))
            if isinstance(record, dict) and os.path.exists(record.get("python", "")):
                return record
    return {}


def write_setup_record(
    project: Project, python: Path, *, adopted: bool, program: str | None = None
) -> None:
    record = {"version": _RECORD_VERSION, "python": str(python), "adopted": adopted}
    atomic_write(project.state() / _record_name(program), json.dumps(record))
    if program and not read_setup_record(project):  # for the commands that are given no config
        write_setup_record(project, python, adopted=False)


def named_python(project: Project) -> str | None:
    """`env.python`: a path from the project's root, or else a program on PATH."""
    if project.loaded is None or (named := project.loaded.env.python) is None:
        return None
    path = project.resolve(named)
    return str(path) if Path(named).name != named or path.exists() else named


def _candidates(
    project: Project, python: str | None, prefer_own: bool, program: str | None
) -> Iterator[_Candidate]:
    if python:
        yield _Candidate(python, "named by --python", must_have_torch=False)
    if named := named_python(project):
        yield _Candidate(named, "named by env.python", must_have_torch=False)
    if prefer_own:
        yield _Candidate(sys.executable, "running this script")
    made = read_setup_record(project, program) if program else {}
    if program and made and not shutil.which(program):  # so an active environment lacks it
        yield _Candidate(made["python"], "from setup", must_have_torch=False)
    for variable, kind in (("VIRTUAL_ENV", "virtualenv"), ("CONDA_PREFIX", "conda environment")):
        if prefix := os.environ.get(variable):
            yield _Candidate(str(system.python_in(Path(prefix))), f"the active {kind}")
    if program and (found := shutil.which(program)):
        beside = Path(found).with_name(system.program_file("python"))
        yield _Candidate(str(beside), f"has {program}")
    if record := made or read_setup_record(project):
        yield _Candidate(record["python"], "from setup", must_have_torch=False)
    if on_path := shutil.which(name := system.default_python()):
        yield _Candidate(on_path, f"{name} on PATH")


def _qualify(candidate: _Candidate) -> Interpreter | None:
    try:
        interpreter = read_interpreter(candidate.python)
    except UserError as error:
        # An old Python that holds torch is the cause to report, not a candidate to pass over.
        if not candidate.must_have_torch or (
            isinstance(error, PythonTooOld) and _shows_torch(candidate)
        ):
            raise
        return None
    has_torch = interpreter.torch or interpreter.half_changed
    return interpreter if has_torch or not candidate.must_have_torch else None


def _shows_torch(candidate: _Candidate) -> bool:
    """A look at the usual folders, since starting every candidate would double `--quick`."""
    prefix = Path(candidate.python).parent.parent
    patterns = ("lib/python3*/*-packages/torch", "local/lib/python3*/*-packages/torch")
    return any(any(prefix.glob(pattern)) for pattern in (*patterns, "Lib/site-packages/torch"))
