"""Tasks for a run that is under way, or over."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpuready.base.errors import UserError
from gpuready.base.system import POSIX
from gpuready.project import Project
from gpuready.report.output import show_report
from gpuready.tasks import limits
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
    keep_going=limits.KEEP_GOING,
    on_exit="A shell command to run at the end, unless Ctrl-C ended it. GPUREADY_CAUSE says why.",
    **limits.HELP,
)
def watch(
    project: Project | None = None,
    python: str | None = None,
    keep_going: bool = False,
    on_exit: str | None = None,
    json: bool = False,
    *,
    command: Sequence[str] = (),
    **given: str | None,
) -> int:
    """Run any training command, and diagnose it if it fails or stalls."""
    from gpuready.diagnosis import report
    from gpuready.diagnosis import watch as watching

    if not command:
        raise UserError("watch needs a command", "put it last, after --")
    policy = replace(limits.read_policy(given, keep_going), on_exit=on_exit)
    context = report.Context(project, python)
    return watching.watch(watching.Job.of(command, context, policy), context, policy, json=json)


TASKS = (diagnose, watch)
