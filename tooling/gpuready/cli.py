"""The `gpuready` command: the Invoke tasks, with no `tasks.py` needed."""

from __future__ import annotations

import re

from invoke.collection import Collection
from invoke.exceptions import ParseError
from invoke.program import Program

from gpuready.base.errors import UserError
from gpuready.base.version import __version__
from gpuready.tasks import collection

_USAGE = """\
Usage: gpuready COMMAND [--flags]
       gpuready COMMAND --help
       gpuready --version
       gpuready --print-completion-script bash|zsh|fish"""


class _Program(Program):
    def print_help(self) -> None:
        """Invoke's own flags steer its shell runner, which we never use, so they go unlisted."""
        print(f"{_USAGE}\n")
        self.list_tasks()

    def print_task_help(self, name: str) -> None:
        print(f"Usage: gpuready {name} [--flags]\n\n{self.collection[name].__doc__}\n")
        self.print_columns(self.parser.contexts[name].help_tuples())

    def parse_tasks(self) -> None:
        try:
            super().parse_tasks()
        except ParseError as error:
            raise ParseError(str(_explain(error, self.collection))) from error


def _explain(error: ParseError, tasks: Collection) -> UserError:
    from gpuready.base.suggestions import closest

    name = error.context.name if error.context else None
    help_text = f"see `gpuready {name} --help`" if name else "see `gpuready --help`"
    if not (unknown := re.fullmatch(r"No idea what '(.*)' is!", str(error))):
        return UserError(str(error), help_text)
    word = unknown[1].partition("=")[0]
    if name and error.context:
        problem, match = f"{name} does not take {word}", closest(word, error.context.flag_names())
    else:
        problem, match = f"{word} is not a command", closest(word, tasks.task_names)
    return UserError(problem, f"did you mean {match}?" if match else help_text)


def main(argv: list[str] | None = None) -> None:
    name = "gpuready"
    _Program(__version__, collection(), name=name, binary=name, binary_names=[name]).run(argv)
