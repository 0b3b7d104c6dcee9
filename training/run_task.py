"""What the scripts here share. They work from any Python, with or without gpuready in it."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path


def run_task(task: str, *, uses_torch: bool = False) -> None:
    arguments = sys.argv[1:]
    # Someone who runs `python script.py` means that Python, if it has torch.
    named = any(argument.partition("=")[0] == "--python" for argument in arguments)
    if uses_torch and not named and importlib.util.find_spec("torch"):
        arguments += ["--python", sys.executable]
    tool = Path(__file__).absolute().parent.parent / ".venv/bin/python"
    if importlib.util.find_spec("gpuready"):
        tool = Path(sys.executable)
    elif not tool.exists():
        sys.exit("error: gpuready is not installed\nfix: run `make run` or `pip install .` first")
    os.execv(tool, [str(tool), "-m", "gpuready", task, *arguments])
