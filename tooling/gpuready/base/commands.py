"""Spelling our own commands so that they work when pasted."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from gpuready.base.process import Argument, Command, quote


def command(*arguments: Argument) -> Command:
    """`invoke ARGUMENTS` or `gpuready ARGUMENTS`, whichever the user has shown to work."""
    return quote([*_program(), *arguments])


def short_path(path: Argument) -> str:
    """The path from the working folder, if it lies inside it."""
    absolute = Path(path).absolute()
    return str(
        absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else absolute
    )


def _program() -> list[str]:
    started = Path(sys.argv[0]).name
    name = started if started in ("invoke", "inv") else "gpuready"
    script = Path(sys.executable).with_name(name)
    on_path = shutil.which(name)
    if not script.exists():
        return [name] if on_path else [sys.executable, "-m", "gpuready"]
    if on_path and os.path.samefile(on_path, script):
        return [name]
    return [short_path(script)]
