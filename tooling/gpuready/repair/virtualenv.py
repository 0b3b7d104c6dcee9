"""The virtualenvs that `setup` makes."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

from gpuready.base import process, system
from gpuready.base.commands import short_path
from gpuready.base.console import say
from gpuready.base.errors import UserError
from gpuready.machine.interpreter import read_interpreter


def virtualenv(folder: Path, *, anew: bool) -> Path:
    """Its Python. It is not made with `venv`, which Debian's Python cannot seed with pip."""
    python = system.python_in(folder)
    with contextlib.suppress(UserError):
        if not anew and read_interpreter(python).in_venv:
            return python
    say(f"Making a virtualenv in {short_path(folder)}...")
    is_virtualenv = (folder / "pyvenv.cfg").is_file()
    if folder.is_symlink() or (folder.is_dir() and not is_virtualenv and any(folder.iterdir())):
        raise UserError(
            f"{short_path(folder)} is not a virtualenv that setup made, so it is not cleared",
            "move it away, or adopt the environment with `setup --python`",
        )
    done = process.run(
        [sys.executable, "-m", "virtualenv", "--clear", "--no-periodic-update", folder]
    )
    if not done.ok:
        raise UserError(
            f"cannot make a virtualenv in {folder}:\n{done.tail(5)}",
            "check the disk's space and permissions",
        )
    return python
