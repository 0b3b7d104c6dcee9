"""Every part in turn, whatever became of the one before, and the record of them all."""

from __future__ import annotations

import contextlib
import json
import platform
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from gpuready.base import system
from gpuready.base.commands import short_path
from gpuready.base.console import plural, say
from gpuready.base.errors import EXIT_BLOCKED, EXIT_OK, UserError
from gpuready.base.files import atomic_write, locked
from gpuready.base.version import __version__
from gpuready.checks.framework import Check, run_checks
from gpuready.findings import Finding, Report, passed
from gpuready.hardware import engine, training
from gpuready.hardware.workspace import SHAPES, Workspace
from gpuready.machine.target import choose_target
from gpuready.project import Project
from gpuready.report import markdown


def _gpu_check(workspace: Workspace) -> Finding:
    output = workspace.run("gpu-check", "gpu-check", "--device", workspace.device)
    return output.problem or passed(output.json["summary"])


PARTS: tuple[Check[Workspace], ...] = (
    Check("hardware.gpu-check", _gpu_check, title="The machine is sound"),
    Check("hardware.preflight", training.preflights, title="Each shape's preflight passes"),
    *(
        Check(
            f"hardware.{shape.name}",
            partial(training.train, shape=shape),
            title=f"The {shape.name} run trains, in the memory and time predicted",
        )
        for shape in SHAPES
    ),
    Check("hardware.regression", engine.regression, title="The engine's regression passes"),
    Check("hardware.sanitizer", engine.sanitizer, title="compute-sanitizer finds no error"),
    Check("hardware.engine-speed", engine.speed, title="The engine is timed on the device"),
)


def run_hardware(project: Project, python: str | None, device: str, out: Path | None) -> Report:
    out = out or project.state("hardware")
    out.mkdir(parents=True, exist_ok=True)
    files, start = (out / f"{device}.json", out / f"{device}.md"), time.monotonic()
    findings: list[Finding] = []
    with _scratch(project) as folder:
        workspace = _workspace(project, folder, python, device)
        for number, part in enumerate(PARTS, 1):
            say(f"{part.id}, {number} of {len(PARTS)}...")
            findings += run_checks([part], workspace)
            # After each part, so that a machine that goes down leaves what it had found.
            left = [part.id for part in PARTS[number:]]
            report = _report(workspace, findings, left, time.monotonic() - start, files)
            atomic_write(files[0], json.dumps(report.to_json(), indent=2, default=str))
            atomic_write(files[1], markdown.render(report) + "\n")
    return report


@contextlib.contextmanager
def _scratch(project: Project) -> Iterator[Path]:
    """Always the same folder, so that the gigabytes of a run that was killed do not pile up."""
    folder = project.state("hardware") / "scratch"
    with locked(project.state("locks") / "hardware", "testing the hardware"):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _workspace(project: Project, folder: Path, python: str | None, device: str) -> Workspace:
    (folder / "pyproject.toml").touch()  # which makes it a project of its own
    if (toolkit := project.state_folder / "cuda").is_dir():
        (Project(folder).state() / "cuda").symlink_to(toolkit)
    try:
        target = choose_target(project, python, prefer_own=True).interpreter.executable
    except UserError:
        if python:
            raise
        target = Path(sys.executable)  # the parts that need torch will say that it has none
    return Workspace(folder, target, device)


def _report(
    workspace: Workspace,
    findings: Sequence[Finding],
    left: Sequence[str],
    seconds: float,
    files: Sequence[Path],
) -> Report:
    blocking = [finding for finding in findings if finding.blocks()]
    skips = [f.id for f in findings if f.status == "skip" and f.applies] + [*left]
    summary = f"{plural(sum(f.status == 'pass' for f in findings), 'check')} passed"
    summary += f" on {workspace.device} in {seconds:.0f} s"
    for words, ids in (
        ("failed", [finding.id for finding in blocking]),
        ("warnings in", [finding.id for finding in findings if finding.status == "warn"]),
        ("not checked", skips),
    ):
        summary += f"; {words}: {', '.join(dict.fromkeys(ids))}" if ids else ""
    if not any(output.json.get("estimate") for output in workspace.outputs.values()):
        summary += "; the time of a step was not predicted"
    machine = [gpu.name for gpu in workspace.gpus] or [system.processor_name()]
    commands = {
        name: {"exit_code": output.finished.returncode, "output": output.json}
        | ({} if output.finished.ok else {"stderr": output.finished.tail(40)})
        for name, output in workspace.outputs.items()
    }
    return Report(
        title="hardware",
        verdict="failed" if blocking else "skipped" if skips else "passed",
        exit_code=EXIT_BLOCKED if blocking else EXIT_OK,
        summary=summary,
        checks=tuple(findings),
        cause=blocking[0].code if blocking else None,
        notes=(f"Machine: {', '.join(machine)}", f"Record: {' and '.join(map(short_path, files))}"),
        extra={
            "gpuready": __version__,
            "device": workspace.device,
            "machine": machine,
            "platform": platform.platform(),
            "seconds": round(seconds, 1),
            "commands": commands,
        },
    )
