"""From a preflight that did not fail to the run that it judged, whichever trainer that is for."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from gpuready.base.commands import short_path
from gpuready.base.console import say
from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write, locked, numbered_folder
from gpuready.checks.command import trainings
from gpuready.diagnosis.report import Context
from gpuready.diagnosis.supervisor import Policy
from gpuready.diagnosis.watch import Job, watch
from gpuready.facts import Facts
from gpuready.findings import Finding, Report
from gpuready.plan.checkpoints import OURS, checkpoints_in, set_aside, set_aside_torn
from gpuready.plan.run_plan import RunPlan
from gpuready.trainers import resume
from gpuready.training.train import Run
from gpuready.workers.client import WITHOUT_GPU, Variables

_WHOLE_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")
_SMALL_FILES = (
    "adapter_*.*", "*config.json", "*token*.json", "tokenizer.model", "vocab.*", "merges.txt",
    "*.jinja", "README.md", "training_args.bin",
)  # fmt: skip


def judged_run(facts: Facts, findings: Sequence[Finding] = ()) -> Run:
    plan, flags = facts.plan.settled_by(findings), facts.options.run_flags
    return Run(plan, facts.trainer, facts.environment, facts.commands.python_flag(), flags)


def require_startable(facts: Facts) -> None:
    """What can be refused before the preflight takes its time."""
    trainer, options, words = facts.trainer, facts.options, facts.project.words
    if not trainer.program:
        return
    if options.cluster:
        raise UserError(
            f"{trainer.title} starts its own processes, and takes no {options.cluster.flags[0]}",
            "choose its GPUs with CUDA_VISIBLE_DEVICES, or put its whole command after --",
        )
    if words:
        if options.max_steps:
            raise UserError("--max-steps cannot change a command", "change the command itself")
        if options.resume and not resume.can_resume(words):
            raise UserError(f"{trainer.title} cannot be told to resume", resume.ADD_THE_FLAG)
        return
    plan = facts.plan
    if trainer.launch("", plan.hardware) is None:
        problem = f"{trainer.title} has no command for {plan.method}"
        raise UserError(problem, "put your own script after --, in place of --config")
    if options.resume and (not plan.resuming or plan.resuming.refusal):
        why = plan.resuming.refusal if plan.resuming else "this config has no key for it"
        raise UserError(f"cannot resume: {why}", "leave out --resume", code="run.cannot-resume")


def has_finished(facts: Facts, report: Report) -> bool:
    """A job that is submitted again must find nothing to do, and no fault."""
    plan = report.extra.get("plan") or {}
    return facts.options.resume and bool(plan.get("resume_from")) and plan["steps_left"] == 0


def start_watched(facts: Facts, report: Report, policy: Policy, *, json: bool = False) -> int:
    options, project = facts.options, facts.project
    steps = ("--max-steps", str(options.max_steps)) if options.max_steps else ()
    flags = options.run_flags + steps
    estimate = (report.extra.get("estimate") or {}).get("step_seconds")
    again = facts.commands.ours("train", "--resume", *flags, *policy.flags)
    job = Job((), estimate=estimate, resume=again)
    context = Context(
        project if project.recipe_path else None, str(facts.interpreter.executable), here=False
    )
    if not facts.trainer.program:
        own = project.arguments(
            "train", *flags, "--python", context.python or "", *["--resume"] * options.resume
        )
        folder = facts.plan.output_dir.value
        job = replace(job, command=[sys.executable, "-m", "gpuready", *own], folder=folder)
        log = policy.log or folder / "watch.log"
        return watch(job, context, replace(policy, log=log), json=json)
    job = replace(job, saves_first=True)
    if project.words:
        return watch(_of_command(facts, report, job), context, policy, json=json)
    folder = facts.plan.output_dir.value
    # Without waiting, since the preflight's choice of checkpoint would be out of date by then.
    with locked(folder / OURS / "lock", f"training into {short_path(folder)}", wait=False):
        policy = replace(policy, log=policy.log or folder / OURS / "train.log")
        return watch(_of_config(facts, job), context, policy, json=json)


def _of_config(facts: Facts, job: Job) -> Job:
    plan, project = facts.plan, facts.project
    config, folder = plan.config, plan.output_dir.value
    assert project.other_config
    written = yaml.safe_dump(project.other_config.value, sort_keys=False)
    if project.overrides:
        atomic_write(config := folder / OURS / "config.yaml", written)
    launch = facts.trainer.launch(short_path(config), plan.hardware)
    assert launch
    variables = {**plan.hardware.variables, **launch.variables, **_path(facts)}
    # axolotl waits for its telemetry as it exits, which behind a firewall keeps the bill going.
    variables["DO_NOT_TRACK"] = os.environ.get("DO_NOT_TRACK", "1")
    job = replace(job, command=launch.words, variables=variables, folder=folder)
    resuming = None if plan.resuming and plan.resuming.refusal else plan.resuming
    if not (resuming and resuming.checkpoint.value):
        # A later --resume would take an earlier run's checkpoint for this run's.
        earlier = checkpoints_in(folder) if resuming and not facts.options.resume else []
        _keep_earlier_run(facts, [path for path in earlier if path.name not in written])
    if not resuming:
        return replace(job, resume=None)
    return _resumed(job, plan) if facts.options.resume else job


def _keep_earlier_run(facts: Facts, checkpoints: Sequence[Path]) -> None:
    """Its result is copied. A whole model's weights are moved, unless this run reads them."""
    folder = facts.plan.output_dir.value
    aside = set_aside(folder, checkpoints)
    weights = _matching(folder, _WHOLE_WEIGHTS) if facts.plan.adapter == "full" else set()
    if weights or any(folder.glob("adapter_model.*")):
        aside = aside or numbered_folder(folder / OURS / "previous")
        for file in _matching(folder, _SMALL_FILES):
            shutil.copy2(file, aside)
        keep = shutil.copy2 if weights and _reads_its_output(facts) else shutil.move
        for file in weights:
            keep(file, aside)
    if aside:
        say(f"This run starts anew. The earlier one is kept in {short_path(aside)}.")


def _reads_its_output(facts: Facts) -> bool:
    """Whether the config names that folder under another key too, as in the base model's."""
    output = facts.plan.output_dir
    named = [facts.project.resolve(path).resolve() for path in facts.trainer.paths()[0]]
    as_output = 0 if output.is_default else 1
    return named.count(output.value.resolve()) > as_output


def _matching(folder: Path, patterns: Sequence[str]) -> set[Path]:
    return {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}


def _of_command(facts: Facts, report: Report, job: Job) -> Job:
    words, views = facts.project.words, trainings(facts, report.checks)
    launch = facts.trainer.launch("", facts.hardware)
    assert launch
    python = str(facts.interpreter.executable)
    start = next(n for n, word in enumerate(launch.words) if word != "env" and "=" not in word)
    command = [
        python if n == start and w in ("python", "python3") else w
        for n, w in enumerate(launch.words)
    ]
    variables = {**({} if facts.on_gpu else WITHOUT_GPU), **_path(facts)}
    job = replace(job, command=command, variables=variables)
    plan = views[0].plan if len(views) == 1 else None
    if plan and plan.resuming and resume.can_resume(words):
        job = replace(job, folder=plan.output_dir.value)
        return _resumed(job, plan) if facts.options.resume else job
    if facts.options.resume:
        raise UserError(
            "cannot resume: the rehearsal did not show exactly one Trainer",
            "leave out --resume, and give the command its checkpoint yourself",
            code="run.cannot-resume",
        )
    return replace(job, resume=None)


def _resumed(job: Job, plan: RunPlan) -> Job:
    assert plan.resuming
    folder, checkpoint = plan.output_dir.value, plan.resuming.checkpoint.value
    set_aside_torn(folder, checkpoint)
    if checkpoint is None:
        say("There is no checkpoint, so training starts from the beginning.")
        return job
    say(f"Resuming from {short_path(checkpoint)}.")
    command = resume.with_checkpoint(job.command, checkpoint) or job.command
    return replace(job, command=command, resumes_in=folder)


def _path(facts: Facts) -> Variables:
    """Trainers start their launcher by name."""
    scripts: Path = facts.interpreter.executable.parent
    return {"PATH": os.pathsep.join([str(scripts), *os.get_exec_path()])}
