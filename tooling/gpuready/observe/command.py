"""A user's own command, made ready to run in the sandbox."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from gpuready.machine.interpreter import Interpreter
from gpuready.observe import shadow
from gpuready.observe.absolute import AbsolutePaths
from gpuready.observe.notebook import read_cells
from gpuready.observe.sandbox import Sandbox
from gpuready.workers.messages.observer import PROGRAMS

_OBSERVER = "gpuready.workers.observer"
_SCRIPTS = (".py", ".sh", ".ipynb")


def runnable(words: Sequence[str]) -> list[str]:
    """A bare script gets its interpreter, and `NAME=value` the program that sets it."""
    start = next(n for n, word in enumerate(words) if not re.match(r"\w+=", word))
    variables, (first, *rest) = words[:start], words[start:]
    if first.endswith(".ipynb"):
        rest = []
    runner = {".py": ["python"], ".sh": ["bash"]}.get(Path(first).suffix, [])
    return [*["env"] * bool(variables), *variables, *runner, first, *rest]


def scripts_in(words: Sequence[str]) -> list[Path]:
    """The first is the one that is run. Others may be what it writes."""
    return [Path(word) for word in words if word.endswith(_SCRIPTS) and "=" not in word]


def prepare(words: Sequence[str], box: Sandbox, python: Interpreter, has_card: bool) -> list[str]:
    paths = AbsolutePaths(box.root, box.shadow, python.prefix)
    homes = [script.resolve().parent for script in scripts_in(words)[:1]]
    for home in homes:
        paths.open(home)
    paths.redirect_files(
        [
            box.shadow,
            *(shadow.under(box.root, h) for h in homes if not h.is_relative_to(Path.cwd())),
        ]
    )
    _put_programs(box.programs, python, has_card)
    command = runnable(words)
    start = next(n for n, word in enumerate(command) if word != "env" and "=" not in word)
    if command[start].endswith(".ipynb"):
        cells = {
            name: paths.redirect(code) for name, code in read_cells(Path(command.pop())).items()
        }
        (file := box.scratch / "cells.json").write_text(json.dumps(cells), encoding="utf-8")
        return [*command, "python", "-m", f"{_OBSERVER}.notebook", str(file)]
    return [word if n == start else paths.redirect(word) for n, word in enumerate(command)]


def _put_programs(folder: Path, python: Interpreter, has_card: bool) -> None:
    folder.mkdir()
    own = shlex.quote(str(python.executable))
    lines = {name: f"{own} -m {_OBSERVER}.programs {name}" for name in PROGRAMS}
    lines |= dict.fromkeys(("python", "python3"), own)
    if not has_card:
        del lines["nvidia-smi"]
    for name, line in lines.items():
        if name.startswith("python") and python.executable.with_name(name).exists():
            continue  # so that a script can still activate another environment
        (folder / name).write_text(f'#!/bin/sh\nexec {line} "$@"\n', encoding="utf-8")
        (folder / name).chmod(0o755)
