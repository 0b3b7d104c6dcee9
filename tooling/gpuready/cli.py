"""The `gpuready` command: the Invoke tasks, with no `tasks.py` needed."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator

from invoke.collection import Collection
from invoke.exceptions import ParseError
from invoke.program import Program

from gpuready.base.errors import UserError
from gpuready.base.redaction import redact
from gpuready.base.version import __version__
from gpuready.report.output import exit_code_of
from gpuready.tasks import collection, words
from gpuready.tasks.common import print_help
from gpuready.tasks.help import overview


class _Program(Program):
    def print_help(self) -> None:
        """Invoke's own flags steer its shell runner, which we never use, so they go unlisted."""
        words.refuse_remainder(None)
        print(overview(self.collection))

    def print_task_help(self, name: str) -> None:
        print_help(name, self.collection[name])

    def parse_core_args(self) -> None:
        with _bad_numbers():
            super().parse_core_args()

    def parse_tasks(self) -> None:
        try:
            with _bad_numbers():
                super().parse_tasks()
        except ParseError as error:
            raise ParseError(redact(str(_explain(error, self.collection)))) from error


@contextlib.contextmanager
def _bad_numbers() -> Iterator[None]:
    """Invoke passes the values of its own numeric flags straight to `int`."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"a flag needs a number: {error}"[:120], "see `gpuready --help`") from error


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
    name, words.command_line = "gpuready", argv
    program = _Program(__version__, collection(), name=name, binary=name, binary_names=[name])

    def run() -> int:
        try:
            program.run(argv)
        except SystemExit as ending:  # the help that led here may still be in the buffer
            if not isinstance(ending.code, int):
                raise
            return ending.code
        finally:
            words.command_line = None
        return 0

    if code := exit_code_of(run):
        sys.exit(code)
