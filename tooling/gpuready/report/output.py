"""How a command ends: its result on stdout, or one message and an exit code."""

from __future__ import annotations

import json as json_module
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuready.base import console
from gpuready.base.errors import EXIT_BLOCKED, EXIT_INTERRUPTED, UserError

if TYPE_CHECKING:
    from gpuready.findings import Report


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
        from gpuready.base.files import atomic_write
        from gpuready.report.junit import render as render_junit

        atomic_write(Path(junit), render_junit(report))
    return report.exit_code
