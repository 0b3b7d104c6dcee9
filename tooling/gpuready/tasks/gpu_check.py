"""The task that judges the machine itself."""

from __future__ import annotations

from invoke.context import Context

from gpuready.report.output import show_report
from gpuready.tasks.common import choice, task


@task(device="What to test: cuda (default) or cpu.")
def gpu_check(
    _: Context,
    config: str | None = None,
    python: str | None = None,
    device: str = "cuda",
    json: bool = False,
    markdown: bool = False,
    junit: str | None = None,
) -> int:
    """Compare each GPU's arithmetic with the CPU's, and measure its speed."""
    from gpuready.checks.gpu_check import run_gpu_check
    from gpuready.project import Project

    report = run_gpu_check(Project.find(config), python, choice("device", device, ("cuda", "cpu")))
    return show_report(report, json=json, markdown=markdown, junit=junit)


TASKS = (gpu_check,)
