"""What to do about a log's cause, in the keys of the run's own file if we have it."""

from __future__ import annotations

from collections.abc import Sequence

from gpuready.base.console import say
from gpuready.base.errors import UserError
from gpuready.base.process import Command
from gpuready.findings import Place
from gpuready.findings.logs.advice import Advice
from gpuready.findings.logs.cause import Diagnosis
from gpuready.findings.logs.log import Log
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import RunPlan
from gpuready.project import Project
from gpuready.trainers import open_trainer
from gpuready.trainers.trainer import Trainer

_ROOM_FOR_WEIGHTS = 0.92  # a batch needs the rest at least
_STOPPED = ("run.interrupted", "run.over-budget")
# Once these are put right, the same run can go on.
NOT_THE_RUNS_FAULT = (
    "run.stalled", "run.unfinished", "run.collective-failed", "run.port-in-use", "run.fragmented",
    "host.disk", "host.ram", "host.shm", "gpu.busy", "gpu.unhealthy",
)  # fmt: skip


def remedy(
    diagnosis: Diagnosis, logs: Sequence[Log], config: Project | None
) -> tuple[str, tuple[Place, ...]]:
    """With the lines of the file that it would change."""
    keys: dict[str, str] = {}
    advice = Advice(diagnosis, logs)
    resume = next((Command(log.resume) for log in logs if log.resume), None)
    try:
        if config:
            trainer = open_trainer(config, offline=True)
            has_bf16 = diagnosis.code != "config.unsupported-on-gpu"
            plan = trainer.read(Hardware.unnamed(has_bf16=has_bf16)).require_plan()
            if not advice.outranks_config and (edit := _edit(diagnosis, trainer, plan)):
                return edit
            keys = plan.keys
            resume = resume or (None if advice.outranks_config else trainer.resume_command(plan))
    except UserError as error:  # the cause stands without it
        say(f"warning: the remedy is not in that file's keys: {error.message}")
    if resume and diagnosis.code in _STOPPED:
        return resume, ()
    if resume and diagnosis.code in NOT_THE_RUNS_FAULT:
        return f"{advice.text(keys).rstrip('.')}; to go on, run `{resume}`", ()
    return advice.text(keys), ()


def _edit(
    diagnosis: Diagnosis, trainer: Trainer, plan: RunPlan
) -> tuple[str, tuple[Place, ...]] | None:
    from gpuready.plan.edits import edit_for
    from gpuready.plan.memory import least_on_each_gpu
    from gpuready.plan.peak import CONTEXT

    if diagnosis.code != "run.out-of-memory":
        return edit_for(diagnosis.code, plan)
    budget = (
        _ROOM_FOR_WEIGHTS * (diagnosis.memory.total - CONTEXT) if diagnosis.memory else float("inf")
    )
    try:
        shapes = trainer.model.weights.shapes
    except UserError:  # it is not on this machine
        shapes = {}
    edit = edit_for(diagnosis.code, plan, lambda run: least_on_each_gpu(run, shapes) < budget)
    preflight = trainer.project.command("preflight")
    return edit and (f"{edit.text}; `{preflight}` says if that fits", edit.where)
