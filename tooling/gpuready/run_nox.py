"""Starting nox, as a module of our own interpreter and with our own noxfile."""

from __future__ import annotations

import sys
from pathlib import Path

from gpuready import process
from gpuready.errors import UserError
from gpuready.project import Project

TRAINING_SESSION = "train"
_NOX = (sys.executable, "-m", "nox", "--noxfile", Path(__file__).with_name("packaged_noxfile.py"))


def make_training_environment(folder: Path) -> None:
    done = process.run(
        [*_NOX, "--envdir", folder.parent, "--session", TRAINING_SESSION, "--", folder]
    )
    if not done.ok:
        raise UserError(
            f"nox could not make a virtualenv in {folder}:\n{done.tail(5)}",
            "check the disk's space and permissions",
        )


def run_session(name: str, envdir: Path, arguments: list[str]) -> process.Finished:
    return process.run([*_NOX, "--envdir", envdir, "--session", name, "--", *arguments], show=True)


def report_file(project: Project, backend: str) -> Path:
    """nox turns every failure into exit code 1, so the whole report is left here."""
    return project.state("regression") / f"{backend}.json"
