"""LD_LIBRARY_PATH and LD_PRELOAD: what they hold, and how to take something out."""

from __future__ import annotations

import os
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from gpuready.base.process import Command

VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD")


def entries(variable: str) -> list[str]:
    text = os.environ.get(variable, "").replace(" " if variable == "LD_PRELOAD" else ";", ":")
    return [entry for entry in text.split(":") if entry]


def entries_offering(library: Path, soname: str) -> list[str]:
    """The entries of either variable through which the loader could have found this file."""
    real = os.path.realpath(library)
    return [
        entry
        for variable in VARIABLES
        for entry in entries(variable)
        if real in (os.path.realpath(entry), os.path.realpath(Path(entry, soname)))
    ]


def without(unwanted: Collection[str]) -> Command:
    """A shell command that takes these entries out and keeps the others."""
    steps = []
    for variable in VARIABLES:
        kept = [entry for entry in entries(variable) if entry not in unwanted]
        if kept != entries(variable):
            assignment = f"export {variable}={shlex.quote(':'.join(kept))}"
            steps.append(assignment if kept else f"unset {variable}")
    return Command("; ".join(steps))


def preferring(folders: Sequence[str]) -> Command:
    return Command(f'export LD_LIBRARY_PATH={shlex.quote(":".join(folders))}:"$LD_LIBRARY_PATH"')
