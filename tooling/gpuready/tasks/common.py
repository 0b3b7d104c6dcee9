"""What all tasks share: declaring one, and reading its flags."""

from __future__ import annotations

import contextlib
import functools
import inspect
import signal
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from inspect import Parameter
from typing import Any

from invoke.context import Context
from invoke.exceptions import Exit
from invoke.parser.argument import Argument
from invoke.tasks import Task

from gpuready.base import console
from gpuready.base.errors import EXIT_TERMINATED, UserError
from gpuready.base.files import discard_report
from gpuready.report.output import exit_code_of

_SHARED_HELP = {
    "config": "The recipe (default: training/config.yaml).",
    "json": "Print one JSON object on stdout, and all else on stderr.",
    "python": "The interpreter that has torch (default: chosen for you, and named in the output).",
    "junit": "Also write the report to this file as JUnit XML.",
    "markdown": "Print the report as Markdown, with home folders and tokens removed.",
}

Body = Callable[..., int | None]


class _Task(Task[Body]):
    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        """Invoke uses the help up as it reads it."""
        kept = dict(self.help)
        try:
            return super().get_arguments(ignore_unknown_help)
        finally:
            self.help = kept


def task(
    *,
    name: str | None = None,
    positional: Sequence[str] = (),
    repeatable: Sequence[str] = (),
    **help: str,
) -> Callable[[Body], Task[Body]]:
    """Make an Invoke task of a function that returns an exit code or raises UserError.

    The other keywords are each flag's help. Give a numeric flag a string default and read it with
    `whole_number`, since Invoke answers a bad int with a traceback. A flag that has help and no
    parameter reaches the function through its `**`.
    """

    def decorate(body: Body) -> Task[Body]:
        def run(*args: Any, **flags: Any) -> int | None:
            discard_report(flags.get("junit"))
            return body(*args, **flags)

        @functools.wraps(body)
        def guarded(context: Context, *args: Any, **flags: Any) -> None:
            if context.config.run.dry:
                console.say(f"--dry: not running {name or body.__name__.replace('_', '-')}")
                return
            with _tidy_termination():
                code = exit_code_of(lambda: run(context, *args, **flags), flags.get("json"))
            if code:
                raise Exit(code=code)

        # Invoke makes a flag of each parameter in the signature.
        signature = inspect.signature(body)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        gathered = [flag for flag in help if flag not in signature.parameters]
        more = [Parameter(flag, Parameter.KEYWORD_ONLY, default=None) for flag in gathered]
        vars(guarded)["__signature__"] = signature.replace(parameters=own + more)
        shared = {flag: text for flag, text in _SHARED_HELP.items() if flag in signature.parameters}
        return _Task(
            guarded,
            name=name,
            help=shared | help,
            positional=list(positional),
            iterable=list(repeatable),
            auto_shortflags=False,
        )

    return decorate


@contextlib.contextmanager
def _tidy_termination() -> Iterator[None]:
    """By default SIGTERM skips every `finally`, leaving half-written files and children behind."""
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(EXIT_TERMINATED))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def choice(flag: str, value: str, allowed: Collection[str]) -> str:
    if value not in allowed:
        raise UserError(f"--{flag} cannot be {value!r}", f"use one of: {', '.join(allowed)}")
    return value


def whole_number(flag: str, value: str, minimum: int = 1) -> int:
    if not value.isdecimal() or int(value) < minimum:
        raise UserError(f"--{flag} cannot be {value!r}", f"use a whole number from {minimum} up")
    return int(value)


def comma_list(value: str | None) -> tuple[str, ...]:
    return tuple(part.strip() for part in (value or "").split(",") if part.strip())


def column_mapping(columns: str | None) -> dict[str, str]:
    pairs = [item.partition("=") for item in comma_list(columns)]
    if not all(part and name for part, _, name in pairs):
        raise UserError(
            f"--columns cannot be {columns!r}", "write it as prompt=NAME,completion=NAME"
        )
    return {part.strip().lower(): name for part, _, name in pairs}
