"""The parts that were asked for, each in turn, whatever became of the one before."""

from __future__ import annotations

import contextlib
import re
import shutil
import sys
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpuready.base import system
from gpuready.base.console import say
from gpuready.base.errors import UserError
from gpuready.base.files import locked
from gpuready.base.process import quote
from gpuready.checks.framework import Check, Judge, run_checks
from gpuready.findings import Finding, Report, passed, skipped, warned
from gpuready.hardware import engine, shapes, training
from gpuready.hardware.record import Record
from gpuready.hardware.workspace import Workspace
from gpuready.machine.driver import read_driver
from gpuready.machine.target import choose_target
from gpuready.project import Project


def _gpu_check(workspace: Workspace) -> Iterator[Finding]:
    output = workspace.gpuready("gpu-check", "--device", workspace.device, *workspace.python_flag)
    yield output.problem or passed(output.json["summary"])
    for check in output.json.get("checks", ()):
        if check["status"] == "warn":
            yield warned(check["code"], check["detail"], check["fix"])


def _run(shape: shapes.Shape, what: str) -> tuple[Judge, str]:
    return partial(training.train, shape=shape), f"{what} trains in the memory and time predicted"


# The most telling first. The sanitizer is last, because it may leave the GPU unusable.
PARTS: dict[str, tuple[Judge, str]] = {
    "gpu-check": (_gpu_check, "The machine is sound"),
    "lora": _run(shapes.LORA, "LoRA"),
    "regression": (engine.regression, "The engine's regression passes"),
    "qlora": _run(shapes.QLORA, "QLoRA with a paged optimizer"),
    "script": _run(shapes.SCRIPT, "An observed script"),
    "fp16": _run(shapes.FP16, "LoRA in fp16"),
    "sharded": _run(shapes.SHARDED, "Sharded LoRA"),
    "sharded-qlora": _run(shapes.SHARDED_QLORA, "Sharded QLoRA"),
    "engine-speed": (engine.speed, "The engine is timed on the device"),
    "sanitizer": (engine.sanitizer, "compute-sanitizer finds no error"),
}


def run_hardware(
    project: Project, python: str | None, device: str, out: Path | None, only: Collection[str] = ()
) -> Report:
    """The report is of this call's parts. The record in `out` has those of earlier calls too."""
    out = (out or project.state("hardware")).absolute()
    out.mkdir(parents=True, exist_ok=True)
    parts = [part for part in PARTS if not only or part in only]
    gpus = read_driver().visible if device == "cuda" else ()
    machine = [gpu.name for gpu in gpus] or [system.processor_name()]
    record = Record(out, device, machine, {p: [_open(p, "it has not run")] for p in PARTS})
    with _scratch(project) as folder:
        workspace = Workspace(folder, _target(project, python), device, gpus, record)
        record.take_up_earlier()
        for number, part in enumerate(parts, 1):
            say(f"{part}, {number} of {len(parts)}...")
            record.begin(part, _open(part, "it started, and did not end"))
            workspace.begin(part)
            judge, title = PARTS[part]
            check = Check[Workspace](f"hardware.{part}", judge, title=title)
            findings = run_checks([check], workspace)
            record.findings[part] = [_outside(workspace, project, f) for f in findings]
            record.write()
    return record.report(parts)


def _outside(workspace: Workspace, project: Project, finding: Finding) -> Finding:
    """A remedy must not name the scratch project, which is gone by the time that it is read."""
    if not finding.fix:
        return finding
    fix = finding.fix.replace(str(workspace.folder), str(project.root))
    fix = re.sub(r" --config \S+\.yaml| -- python train\.py.*", "", fix)
    if fix.endswith(" fix-torch"):  # there, the Python was the first on PATH
        fix += f" {quote(workspace.python_flag)}"
    return replace(finding, fix=type(finding.fix)(fix))


def _open(part: str, reason: str) -> Finding:
    finding = skipped(reason, f"run it with --only {part}")
    return replace(finding, id=f"hardware.{part}", title=PARTS[part][1])


@contextlib.contextmanager
def _scratch(project: Project) -> Iterator[Path]:
    """Always the same folder, so that the gigabytes of a run that was killed do not pile up."""
    folder = project.state("hardware") / "scratch"
    with locked(project.state("locks") / "hardware", "testing the hardware"):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        (folder / "pyproject.toml").touch()  # which makes it a project of its own
        # The toolkit and the builds are the project's, so that three calls compile only once.
        for shared in (project.state_folder / "cuda", project.state("engine")):
            if shared.is_dir():
                (Project(folder).state() / shared.name).symlink_to(shared)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _target(project: Project, python: str | None) -> Path:
    try:
        return choose_target(project, python, prefer_own=True).interpreter.executable
    except UserError:
        if python:
            raise
        return Path(sys.executable)  # the parts that need torch will say that it has none
