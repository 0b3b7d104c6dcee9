"""How a command ends: its result on stdout, or one message and an exit code."""

from __future__ import annotations

import contextlib
import json as json_module
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuready.base import console
from gpuready.base.errors import EXIT_BLOCKED, EXIT_INTERRUPTED, UserError
from gpuready.base.redaction import redact, redact_all

if TYPE_CHECKING:
    from gpuready.findings import Report

# The JSON fields that hold rows of data and models' answers.
_DATA_FIELDS = ("parts", "rows", "text")


def exit_code_of(action: Callable[[], int | None], json: bool | None = False) -> int:
    """Run an action, turning what can go wrong into one message and an exit code."""
    console.prepare_streams()
    sys.excepthook = _show_crash
    try:
        code = action() or 0
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        console.say("\nInterrupted.")
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        return EXIT_BLOCKED
    except OSError as error:
        problem = UserError.from_os_error(error)
    except UserError as error:
        problem = error
    except (ValueError, OverflowError) as error:
        # Python's own refusals of a huge number, which may come from any file or variable.
        if not (isinstance(error, OverflowError) or "integer string conversion" in str(error)):
            raise
        problem = UserError(
            f"a number is too large to use: {str(error).partition(';')[0]}",
            "correct it in the file, flag or variable that it came from",
        )
    finally:
        console.drop_unwritable_output()
    with contextlib.suppress(OSError):
        console.say(str(problem))
    with contextlib.suppress(OSError):
        if json:
            fields = {"error": problem.message, "fix": problem.fix, "exit_code": problem.exit_code}
            print_json(fields | ({"code": problem.code} if problem.code else {}))
    console.drop_unwritable_output()
    return problem.exit_code


def _show_crash(_: object, error: BaseException, __: object) -> None:
    import traceback

    console.say("".join(traceback.format_exception(error)).rstrip())


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        error.filename = "stdout"
        raise


def print_json(fields: Mapping[str, Any]) -> None:
    plain = json_module.loads(json_module.dumps(fields, default=str))
    _print(json_module.dumps(redact_all(plain, _DATA_FIELDS), indent=2))


def show_result(text: str, fields: Mapping[str, Any], *, json: bool) -> None:
    """Print a command's result: as text, or as JSON with the text on stderr."""
    if json:
        console.say(text)
        print_json(fields)
    else:
        _print(console.printable(redact(text)))


def show_report(
    report: Report,
    *,
    json: bool = False,
    markdown: bool = False,
    junit: str | None = None,
    verbose: bool = True,
) -> int:
    """Print a report in the form asked for, and return its exit code."""
    colour = console.wants_colour(sys.stdout)
    try:
        _print(as_text(report, json=json, markdown=markdown, verbose=verbose, colour=colour))
    finally:  # CI still wants its file when stdout is a closed pipe
        if junit:
            write_junit(report, Path(junit))
    return report.exit_code


def as_text(
    report: Report,
    *,
    json: bool = False,
    markdown: bool = False,
    verbose: bool = True,
    colour: bool = False,
) -> str:
    if json:
        return json_module.dumps(report.to_json(), indent=2, default=str)
    if markdown:
        from gpuready.report.markdown import render

        return render(report)
    from gpuready.report import brief, terminal

    return (terminal.render if verbose else brief.render)(redact_all(report), colour=colour)


def write_junit(report: Report, path: Path) -> None:
    from gpuready.base.files import atomic_write
    from gpuready.report.junit import render

    atomic_write(path, render(redact_all(report)))
