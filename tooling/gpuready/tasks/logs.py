"""Tasks for a run that is under way, or over."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from pathlib import Path

from gpuready.base.errors import UserError
from gpuready.base.system import POSIX
from gpuready.project import Project
from gpuready.report.output import show_report
from gpuready.tasks.common import WHOSE_CONFIG, task

_CONFIG = "The run's own file, so that the remedy is in its keys."


@task(
    takes=WHOSE_CONFIG,
    words="files",
    config=_CONFIG,
    here="This is the machine that failed, although the log does not name it: check it too.",
)
def diagnose(
    project: Project | None = None,
    python: str | None = None,
    here: bool = False,
    json: bool = False,
    markdown: bool = False,
    junit: str | None = None,
    *,
    files: Sequence[str] = (),
) -> int:
    """Say why a run failed, from its log.

    Give files, folders, or - for standard input.
    """
    from gpuready.diagnosis import report
    from gpuready.diagnosis.sources import read_logs

    context = report.Context(project, python, here or None)
    found = report.diagnose(read_logs(files), context)
    return show_report(found, json=json, markdown=markdown, junit=junit)


@task(
    takes=WHOSE_CONFIG,
    words="command",
    needs=POSIX,
    config=_CONFIG,
    log="Append the output to this file (default: watch-DATE-TIME.log).",
    stall_minutes="End a run that is silent and idle for this long (60 with --on-exit).",
    keep_going="Do not end a run whose loss has been NaN for 20 logged steps.",
    on_exit="A shell command to run at the end, unless Ctrl-C ended it. GPUREADY_CAUSE says why.",
)
def watch(
    project: Project | None = None,
    python: str | None = None,
    log: str | None = None,
    stall_minutes: str | None = None,
    keep_going: bool = False,
    on_exit: str | None = None,
    json: bool = False,
    *,
    command: Sequence[str] = (),
) -> int:
    """Run any training command, and diagnose it if it fails or stalls."""
    assert sys.platform != "win32"
    from gpuready.diagnosis import report
    from gpuready.diagnosis import watch as watching

    if not command:
        raise UserError("watch needs a command", "put it last, after --")
    return watching.watch(
        command,
        report.Context(project, python),
        log=Path(log).expanduser() if log else None,
        stall_minutes=None if stall_minutes is None else _minutes(stall_minutes),
        keep_going=keep_going,
        on_exit=on_exit,
        json=json,
    )


def _minutes(text: str) -> float:
    try:
        minutes = float(text)
    except ValueError:
        minutes = math.nan
    if not 0 < minutes < 1e6:
        raise UserError(
            f"--stall-minutes cannot be {text!r:.80}", "use a number above 0, such as 20"
        )
    return minutes


TASKS = (diagnose, watch)
