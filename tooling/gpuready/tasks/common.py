"""What all tasks share: flags, errors, exit codes and output."""

from __future__ import annotations

import functools
import inspect
import json as json_module
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from invoke.context import Context
from invoke.exceptions import Exit
from invoke.parser.argument import Argument
from invoke.tasks import Task

from gpuready import console
from gpuready.errors import EXIT_BLOCKED, EXIT_INTERRUPTED, UserError

if TYPE_CHECKING:
    from gpuready.findings import Report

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
    `whole_number`, since Invoke answers a bad int with a traceback.
    """

    def decorate(body: Body) -> Task[Body]:
        @functools.wraps(body)
        def guarded(context: Context, *args: Any, **flags: Any) -> None:
            if context.config.run.dry:
                console.say(f"--dry: not running {name or body.__name__.replace('_', '-')}")
            elif code := exit_code_of(lambda: body(context, *args, **flags), flags.get("json")):
                raise Exit(code=code)

        names = inspect.signature(body).parameters
        return _Task(
            guarded,
            name=name,
            help={flag: text for flag, text in _SHARED_HELP.items() if flag in names} | help,
            positional=list(positional),
            iterable=list(repeatable),
            auto_shortflags=False,
        )

    return decorate


def exit_code_of(action: Callable[[], int | None], json: bool | None = False) -> int:
    """Run an action, turning what can go wrong into one message and an exit code."""
    try:
        return action() or 0
    except KeyboardInterrupt:
        console.say("\nInterrupted.")
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        return EXIT_BLOCKED
    except OSError as error:
        problem = UserError.from_os_error(error)
    except UserError as error:
        problem = error
    console.say(str(problem))
    if json:
        print_json({"error": problem.message, "fix": problem.fix, "exit_code": problem.exit_code})
    return problem.exit_code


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


def print_json(fields: Mapping[str, Any]) -> None:
    print(json_module.dumps(fields, indent=2, default=str))


def show_result(text: str, fields: Mapping[str, Any], *, json: bool) -> None:
    """Print a command's result: as text, or as JSON with the text on stderr."""
    print(console.printable(text), file=sys.stderr if json else sys.stdout, flush=True)
    if json:
        print_json(fields)


def show_report(
    report: Report, *, json: bool = False, markdown: bool = False, junit: str | None = None
) -> int:
    """Print a report in the form asked for, and return its exit code."""
    if json:
        print_json(report.to_json())
    elif markdown:
        from gpuready.report.markdown import render as render_markdown

        print(render_markdown(report))
    else:
        from gpuready.report.terminal import render

        print(render(report, colour=console.wants_colour(sys.stdout)), flush=True)
    if junit:
        from gpuready.files import atomic_write
        from gpuready.report.junit import render as render_junit

        atomic_write(Path(junit), render_junit(report))
    return report.exit_code
