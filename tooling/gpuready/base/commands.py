"""Spelling our own commands so that they work when pasted."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from gpuready.base.process import Argument, Command, quote
from gpuready.base.system import program_file

# Each task enters its own as it is declared, so that no printed command has a flag that it refuses.
FLAGS_OF: dict[str, set[str]] = {}


def command(*arguments: Argument, elsewhere: bool = False) -> Command:
    """`invoke ARGUMENTS` or `gpuready ARGUMENTS`, whichever the user has shown to work.

    One for another machine has no path of this one before it.
    """
    return quote([*([program_name()] if elsewhere else _program()), *arguments])


def short_path(path: Argument) -> str:
    """The path from the working folder, if it lies inside it."""
    absolute = Path(path).absolute()
    is_inside = absolute.is_relative_to(Path.cwd())
    # With slashes, which Windows takes too, since a command may be meant for the GPU machine.
    return absolute.relative_to(Path.cwd()).as_posix() if is_inside else str(absolute)


def program_name() -> str:
    started = Path(sys.argv[0]).stem
    return started if started in ("invoke", "inv") else "gpuready"


def _program() -> list[str]:
    name = program_name()
    script = Path(sys.executable).with_name(program_file(name))
    on_path = shutil.which(name)
    if not script.exists():
        return [name] if on_path else [sys.executable, "-m", "gpuready"]
    if on_path and os.path.samefile(on_path, script):
        return [name]
    return [os.path.normpath(short_path(script))]
