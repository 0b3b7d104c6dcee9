"""Starting nox, as a module of our own interpreter and with our own noxfile."""

from __future__ import annotations

import sys
from pathlib import Path

from gpuready.base import process
from gpuready.project import Project

_NOXFILE = Path(__file__).parent.with_name("packaged_noxfile.py")
_NOX = (sys.executable, "-m", "nox", "--noxfile", _NOXFILE)


def run_session(name: str, envdir: Path, arguments: list[str]) -> process.Finished:
    return process.run([*_NOX, "--envdir", envdir, "--session", name, "--", *arguments], show=True)


def report_file(project: Project, backend: str) -> Path:
    """nox turns every failure into exit code 1, so the whole report is left here."""
    return project.state("regression") / f"{backend}.json"
