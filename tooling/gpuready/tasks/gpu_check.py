"""The task that judges the machine itself."""

from __future__ import annotations

from invoke.context import Context

from gpuready.base.errors import UserError
from gpuready.report.output import show_report
from gpuready.tasks.common import choice, task, whole_number

_LONGEST_SOAK = 24 * 3600


@task(
    device="What to test: cuda (default) or cpu.",
    seconds="How long to keep the load on (default: 30, or 1 on the CPU).",
)
def gpu_check(
    _: Context,
    config: str | None = None,
    python: str | None = None,
    device: str = "cuda",
    json: bool = False,
    markdown: bool = False,
    junit: str | None = None,
    seconds: str | None = None,
) -> int:
    """Is this machine a lemon? Tests each GPU's results, speed and heat under load."""
    from gpuready.checks.gpu_check.report import run_gpu_check
    from gpuready.project import Project

    load = None if seconds is None else whole_number("seconds", str(seconds))
    if load and load > _LONGEST_SOAK:
        raise UserError(f"--seconds cannot be {load}", f"use at most {_LONGEST_SOAK}, a day")
    device = choice("device", device, ("cuda", "cpu"))
    report = run_gpu_check(Project.find(config), python, device, load)
    return show_report(report, json=json, markdown=markdown, junit=junit)


TASKS = (gpu_check,)
