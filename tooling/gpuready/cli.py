"""The `gpuready` command: the Invoke tasks, with no `tasks.py` needed."""

from __future__ import annotations

import importlib.util
import sys

from invoke.program import Program

from gpuready import __version__
from gpuready.tasks import collection


def main(argv: list[str] | None = None) -> None:
    program = Program(
        name="gpuready", binary="gpuready", version=__version__, namespace=collection()
    )
    program.run(argv)


def run_script(task: str) -> None:
    """Be one task. Someone who runs `python script.py` means that Python, if it has torch."""
    arguments = sys.argv[1:]
    takes_python = any(flag.name == "python" for flag in collection()[task].get_arguments())
    named = any(argument.partition("=")[0] == "--python" for argument in arguments)
    if takes_python and not named and importlib.util.find_spec("torch"):
        arguments += ["--python", sys.executable]
    main([sys.argv[0], task, *arguments])
