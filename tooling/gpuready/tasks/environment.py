"""Tasks that change a Python environment."""

from __future__ import annotations

from gpuready.base import system
from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.project import Project
from gpuready.report.output import show_result
from gpuready.tasks.common import ANY_CONFIG, choice, task


@task(
    takes=ANY_CONFIG,
    remainder="command",
    device="The default, auto, takes a GPU if the machine has one.",
    python="Adopt this environment and add only what it lacks, instead of making one.",
    force="Make the environment anew even if it is up to date.",
    undo="Take out what the last setup added to an environment, and put back what it replaced.",
)
def setup(
    project: Project,
    python: str | None = None,
    device: str = "auto",
    force: bool = False,
    json: bool = False,
    undo: bool = False,
) -> None:
    """Install the trainer, a torch that suits it, and what the run needs."""
    from gpuready.repair import fix_torch as repair
    from gpuready.repair.setup import set_up

    if undo:
        outcome = repair.undo(project, repair.Request(python=python))
        show_result(outcome.text, outcome.to_json(), json=json)
        return
    device = choice("device", device, ("auto", "cuda", "cpu"))
    result = set_up(project, device=device, python=python, force=force)
    python_flag = ("--python", short_path(result.python))
    step = f"\nNext: {project.command('preflight', *python_flag)}" if project.words else ""
    show_result(result.describe() + step, result.to_json(), json=json)


@task(
    takes=ANY_CONFIG,
    device="What torch must work on (default: cuda).",
    dry_run="Show the plan, without using the network or changing anything.",
    yes="Do not ask before changing the environment.",
    undo="Restore the environment as it was before the last repair. Repeat it to go further.",
    keep_version="Change only the CUDA variant, not torch's version.",
    torch="Install this torch, such as 2.7.1, 2.7.1+cu128 or '>=2.6', if it can run here.",
    verify="kernel (default) launches one on the GPU; static is for a machine without one.",
    for_gpu="Plan for this GPU rather than the machine's own, such as 'RTX 4090'.",
    for_driver="Plan for this driver version rather than the machine's own, such as 550.",
)
def fix_torch(
    project: Project,
    python: str | None = None,
    dry_run: bool = False,
    yes: bool = False,
    undo: bool = False,
    keep_version: bool = False,
    torch: str | None = None,
    verify: str | None = None,
    for_gpu: str | None = None,
    for_driver: str | None = None,
    json: bool = False,
    device: str = "cuda",
) -> int:
    """Repair a torch that does not suit the driver or the GPU, safely.

    It launches kernels with the new torch, and puts the old one back if they fail.
    """
    from gpuready.repair import fix_torch as repair

    if undo + keep_version + bool(torch) > 1:
        raise UserError("--undo, --keep-version and --torch exclude each other", "give one of them")
    if choice("device", device, ("cuda", "cpu")) == "cuda":
        system.require(system.LINUX, "fix-torch")
    elif for_gpu or for_driver:
        raise UserError("--device cpu has no GPU or driver to plan for", "leave it out")
    request = repair.Request(
        device=device,
        python=python,
        dry_run=dry_run,
        yes=yes,
        keep_version=keep_version,
        torch=torch,
        verify=verify and choice("verify", verify, ("kernel", "static")),
        for_gpu=for_gpu,
        for_driver=for_driver,
    )
    outcome = (repair.undo if undo else repair.fix_torch)(project, request)
    show_result(outcome.text, outcome.to_json(), json=json)
    return outcome.exit_code


TASKS = (setup, fix_torch)
