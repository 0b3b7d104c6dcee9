"""The tasks that judge the machine itself, and gpuready on it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from gpuready.base.errors import UserError
from gpuready.base.system import LINUX
from gpuready.project import Project
from gpuready.report.output import show_report
from gpuready.tasks.common import OVERRIDES, choice, comma_list, task, whole_number

if TYPE_CHECKING:
    from gpuready.findings import Report

_LONGEST_SOAK = 24 * 3600


@task(
    takes=OVERRIDES,
    needs=LINUX,
    device="What to test (default: cuda).",
    seconds="How long to keep the load on (default: 30, or 1 on the CPU).",
)
def gpu_check(
    project: Project,
    python: str | None = None,
    device: str = "cuda",
    json: bool = False,
    markdown: bool = False,
    junit: str | None = None,
    seconds: str | None = None,
) -> int:
    """Is this machine a lemon? Tests each GPU under load."""
    from gpuready.checks.gpu_check.report import run_gpu_check

    load = None if seconds is None else whole_number("seconds", str(seconds))
    if load and load > _LONGEST_SOAK:
        raise UserError(f"--seconds cannot be {load}", f"use at most {_LONGEST_SOAK}, a day")
    device = choice("device", device, ("cuda", "cpu"))
    report = run_gpu_check(project, python, device, load)
    return show_report(report, json=json, markdown=markdown, junit=junit)


@task(
    needs=LINUX,
    device="What to test (default: cuda).",
    out="The folder for the JSON record and the Markdown table (default: .gpuready/hardware).",
    only="The parts to run, such as gpu-check,lora (default: all). Records in one folder add up.",
)
def hardware(
    project: Project,
    python: str | None = None,
    device: str = "cuda",
    out: str | None = None,
    only: str | None = None,
    json: bool = False,
) -> int:
    """Test gpuready itself on this GPU, offline, with generated models."""
    return show_report(hardware_report(project, python, device, out, only), json=json)


def hardware_report(
    project: Project, python: str | None, device: str, out: str | None, only: str | None
) -> Report:
    from gpuready.hardware.session import PARTS, run_hardware

    device, folder = choice("device", device, ("cuda", "cpu")), out and Path(out).expanduser()
    parts = [choice("only", part, PARTS) for part in comma_list(only)]
    return run_hardware(project, python, device, folder or None, parts)


TASKS = (gpu_check, hardware)
