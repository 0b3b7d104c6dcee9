"""`train`, once the preflight has passed: start the workers, and record what came of it."""

from __future__ import annotations

import json
import os
import platform
import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from gpuready.base.commands import short_path
from gpuready.base.console import plural, say
from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write, locked
from gpuready.base.process import Command
from gpuready.base.relay import Relay
from gpuready.base.version import __version__
from gpuready.diagnosis.remedies import NOT_THE_RUNS_FAULT
from gpuready.findings.codes import CODES
from gpuready.findings.logs.cause import find_cause
from gpuready.findings.logs.log import read_log
from gpuready.findings.signatures import UNKNOWN
from gpuready.machine.environment import Environment
from gpuready.machine.gpu import dotted
from gpuready.machine.stack import STACK
from gpuready.model.files import ModelFiles
from gpuready.plan.edits import cause_of
from gpuready.plan.folder import RunFolder
from gpuready.plan.run_plan import RunPlan
from gpuready.project import Project
from gpuready.trainers.recipe.identity import changes, hash_data, identity_of
from gpuready.trainers.recipe.job import training_job
from gpuready.trainers.trainer import Trainer
from gpuready.training.adapter import Adapter, describing_files, sample_hash
from gpuready.training.plot import loss_plot
from gpuready.training.prompt_format import PromptFormat
from gpuready.workers import client
from gpuready.workers.messages.training import RUN, RunRequest, RunResult


@dataclass(frozen=True)
class Trained:
    summary: dict[str, Any]
    next_command: Command
    exit_code: int = 0

    def describe(self) -> str:
        summary = self.summary
        if not summary["finished"]:
            saved = f"Stopped and saved at step {summary['steps']} of {summary['planned_steps']}."
            return f"{saved}\nNext: {self.next_command}"
        before, after = summary["eval_loss_before"], summary["eval_loss_after"]
        loss = (
            f": eval loss {before:.4f} to {after:.4f} ({after / before - 1:+.0%})"
            if before and after
            else ""
        )
        if (best := summary.get("best_step")) and best != summary["steps"]:
            loss += f" at step {best}, the best, whose adapter is kept"
        return (
            f"Trained {plural(summary['steps'], 'step')}{loss}.\n"
            f"The adapter is {short_path(summary['adapter'])}, beside summary.json and loss.svg.\n"
            f"Next: {self.next_command}"
        )


@dataclass(frozen=True)
class Run:
    plan: RunPlan
    trainer: Trainer
    environment: Environment
    # For the commands that we print: what chooses this Python, and what else chose this run.
    python_flag: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.plan.output_dir.value)

    def command(self, task: str, *arguments: str) -> Command:
        return self.trainer.project.command(task, *arguments, *self.python_flag)

    @cached_property
    def data_hashes(self) -> dict[Path, str]:
        return hash_data(self.trainer.project)

    @property
    def identity(self) -> dict[str, Any]:
        return identity_of(self.trainer, self.plan, self.data_hashes)

    def changed_since(self, earlier: dict[str, Any]) -> dict[str, Any]:
        return changes(earlier, self.identity)

    def how_to_resume(self, earlier: dict[str, Any], moved_to: Path | None = None) -> str:
        """The command that finishes that run, after whatever no flag can put back."""
        changed = self.changed_since(earlier)
        first = [f"put back {key}" for key in ("the data", "the tokenizer") if key in changed]
        settings = {key: value for key, value in changed.items() if not key.startswith("the ")}
        if "the tokenizer" in changed and any(key.startswith("model.") for key in settings):
            first.pop()  # those settings make it
        if processes := changed.get("the number of processes"):
            first.append(f"make the number of processes {processes} again")
        if moved_to:
            settings["training.output_dir"] = str(moved_to)
            if earlier.get("epochs") not in (None, self.plan.schedule.epochs.value):
                settings["training.num_train_epochs"] = earlier["epochs"]
            if self.trainer.project.require_recipe().training.max_steps:
                settings["training.max_steps"] = earlier.get("max_steps")
        project = with_settings(self.trainer.project, settings)
        command = project.command("train", "--resume", *self.flags, *self.python_flag)
        return f"{' and '.join(first)}, then run `{command}`" if first else command


def with_settings(project: Project, settings: dict[str, Any]) -> Project:
    """As if each had been given with --set."""
    flags = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())
    return replace(project, overrides=(*project.overrides, *flags))


def train(run: Run, *, resume: bool = False) -> Trained:
    folder, hardware = run.folder, run.plan.hardware
    cluster = hardware.cluster
    rank = (
        cluster.options.get("node-rank", platform.node()) if cluster and cluster.nodes > 1 else "0"
    )
    export = run.command("export", "--adapter", short_path(folder.adapter))
    with locked(folder.path / f".lock-{rank}", f"training into {short_path(folder.path)}"):
        folder.require_ours()
        with locked(folder.path / ".lock", "moving the earlier run"):  # nodes may share a disk
            step, max_steps = _begin(run, resume)
        if folder.has_finished():
            say("That run has already finished.")
            return Trained(folder.read("summary"), export)
        (model := run.trainer.model).download()
        if step:
            _require_same_weights(model, Adapter(folder.checkpoints[step]))
        request: RunRequest = {
            "job": training_job(run.trainer, run.plan),
            "output": str(folder.path),
            "max_steps": max_steps,
            "resume_step": step,
            "adapter_files": describing_files(
                model,
                PromptFormat.of(run.trainer.tokenizer),
                in_4_bits=bool(run.plan.quantization.bits.value),
            ),
        }
        if not cluster and hardware.driver and (count := len(hardware.driver.visible)) > 1:
            say(f"Using one GPU; --nproc-per-node {count} would use them all.")
        say("Starting the trainer...")
        python, start = run.environment.interpreter.executable, time.monotonic()
        launcher = cluster.launcher(python) if cluster else [python]
        with Relay(folder.log(rank), "train", f"from step {step}") as log:
            reply = client.call_ranks(launcher, RUN, request, env=hardware.variables, relay=log)
            result = _result(run, reply, log)
        summary = _summary(run, result) | {"seconds": round(time.monotonic() - start, 1)}
        points = list({int(step): loss for step, loss in result["eval_losses"]}.items())
        atomic_write(folder.plot, loss_plot(result["losses"], points))
        folder.write("summary", summary)
    if result["finished"]:
        return Trained(summary, export)
    return Trained(summary, _again(run), 128 + (reply.finished.forwarded or 15))


def _require_same_weights(model: ModelFiles, checkpoint: Adapter) -> None:
    if (record := checkpoint.record) and record.base_sample != sample_hash(model):
        then = f", which are those of commit {record.base_commit}" if record.base_commit else ""
        raise UserError(
            f"cannot resume: the weights of {model.name} have changed since the checkpoint",
            f"put back the weights that it was trained on{then}",
        )


def _again(run: Run) -> Command:
    if run.folder.checkpoints:
        return run.command("train", "--resume", *run.flags)
    steps = run.plan.schedule.max_steps
    flag = (steps.key, str(steps.value)) if steps.key == "--max-steps" else ()
    return run.command("train", *run.flags, *flag)


def _begin(run: Run, resume: bool) -> tuple[int, int | None]:
    """The step to go on from, and the step to stop at."""
    folder, schedule = run.folder, run.plan.schedule
    earlier, max_steps = folder.read("run"), schedule.max_steps.value
    step = max(folder.checkpoints, default=0) if resume else 0
    if step:
        if not earlier:
            raise UserError(
                f"the checkpoints in {short_path(folder.path)} have no run.json",
                "leave out --resume",
            )
        if changed := run.changed_since(earlier):
            raise UserError(
                f"cannot resume: {next(iter(changed))} has changed since the checkpoint",
                run.how_to_resume(earlier),
            )
        max_steps = max_steps or earlier["max_steps"]
        say(f"Resuming from step {step}.")
    elif resume:
        say("There is no checkpoint, so training starts from the beginning.")
    length = {"max_steps": max_steps, "epochs": schedule.epochs.value}
    continues = step and all(earlier.get(key) == value for key, value in length.items())
    unfinished = None if step else folder.unfinished_step()
    if not continues and (aside := folder.set_aside(keep_checkpoints=bool(step))):
        say(f"The earlier run's files are now in {short_path(aside)}.")
        if unfinished:
            remedy = run.how_to_resume(earlier, aside)
            say(f"It stopped at step {unfinished}. To finish it: {remedy}")
    folder.write("run", {"identity": run.identity, **length})
    return step, max_steps


def _result(run: Run, reply: client.Reply[RunResult], log: Relay) -> RunResult:
    """Running it again is the remedy only where nothing says that it would fail again."""
    finished, error = reply.finished, reply.error
    if finished.forwarded and not error and not any(a["finished"] for a in reply.answers):
        log.note("it was told to stop", "run.interrupted", show=False)
    else:
        if error and error["code"]:
            log.note(error["text"], error["code"], show=False)
        log.note(f"the trainer {finished.ending}", show=False)
    if reply.answers and not error:
        return reply.answers[0]
    if finished.forwarded:
        raise UserError("stopped before it could save", _again(run), 128 + finished.forwarded)
    problem = f"training stopped: {error['text']}" if error else f"the trainer {finished.ending}"
    code, fix, _ = cause_of(error["text"], error, run.plan) if error else (None, None, ())
    if not (error and error["code"]):  # the log may show what set the error off
        with log.read() as file:
            found = find_cause([read_log(file, short_path(log.path))])
        if found and found.code not in (code, UNKNOWN):
            problem += (
                f"\nThe cause: {found.meaning}, at {found.root.source}:{found.root.line.number}"
            )
            code, fix = found.code, found.fix(run.plan.keys) or CODES[found.code].remedy
    if code == "run.interrupted":
        fix = _again(run)
    elif code in NOT_THE_RUNS_FAULT:
        fix = f"{(fix or CODES[code].remedy).rstrip('.')}, then run `{_again(run)}`"
    elif fix is None and error is None:
        fix = f"see in `dmesg` whether memory ran out or a GPU failed, then run `{_again(run)}`"
    fix = fix or f"{short_path(log.path)} has the traceback; fix that before you train again"
    raise UserError(problem, fix, code=code)


def _summary(run: Run, result: RunResult) -> dict[str, Any]:
    environment, hardware = run.environment, run.plan.hardware
    return {
        **result,
        "adapter": str(run.folder.adapter) if result["finished"] else None,
        "precision": run.plan.precision.value,
        "recipe": msgspec.to_builtins(run.trainer.project.require_recipe()),
        "model_commit": run.trainer.model.commit,
        "data": {path.name: digest for path, digest in run.data_hashes.items()},
        "versions": {
            "gpuready": __version__,
            "python": dotted(environment.interpreter.version),
            "torch": str(environment.torch),
            **{name: str(environment.packages[name].version) for name in STACK},
        },
        "hardware": {
            "device": hardware.local_device,
            "gpus": [gpu.name for gpu in hardware.gpus],
            "driver": hardware.driver.version if hardware.driver else None,
            "cpus": os.cpu_count(),
        },
    }
