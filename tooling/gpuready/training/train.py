"""`train`, once the preflight has passed: start the workers, and record what came of it."""

from __future__ import annotations

import os
import platform
import time
from dataclasses import dataclass
from typing import Any

import msgspec

from gpuready.base.commands import short_path
from gpuready.base.console import plural, say
from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write, locked
from gpuready.base.process import Command
from gpuready.base.version import __version__
from gpuready.checks.facts import Facts
from gpuready.machine.gpu import dotted
from gpuready.machine.stack import STACK
from gpuready.model.errors import Damaged
from gpuready.training.plot import loss_plot
from gpuready.training.run_folder import RunFolder
from gpuready.workers import client
from gpuready.workers.protocol import Message

# These may change between a checkpoint and its resumption without changing what is learnt.
_FREE_TO_CHANGE = (
    "output_dir",
    "logging_steps",
    "save_steps",
    "save_total_limit",
    "gradient_checkpointing",
    "num_train_epochs",
)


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
        return (
            f"Trained {plural(summary['steps'], 'step')}{loss}.\n"
            f"The adapter is {short_path(summary['adapter'])}, beside summary.json and loss.svg.\n"
            f"Next: {self.next_command}"
        )


def identity(facts: Facts) -> dict[str, Any]:
    """What must be the same for a checkpoint to continue this run."""
    recipe, cluster = msgspec.to_builtins(facts.recipe), facts.options.cluster
    settings = {
        f"{section}.{key}": value
        for section in ("model", "quantization", "lora", "training")
        for key, value in recipe[section].items()
        if key not in _FREE_TO_CHANGE
    }
    settings["the data"] = [scan.sha256 for scan in facts.scans.both]
    settings["the tokenizer"] = facts.tokenizer.fingerprint
    settings["the number of processes"] = cluster.nodes * cluster.processes if cluster else 1
    same_as_stored: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(settings))
    return same_as_stored


def run_folder(facts: Facts) -> RunFolder:
    return RunFolder(facts.project.resolve(facts.recipe.training.output_dir))


def train(facts: Facts, *, max_steps: int | None = None, resume: bool = False) -> Trained:
    folder, cluster = run_folder(facts), facts.options.cluster
    rank = cluster.options.get("node-rank", platform.node()) if cluster else "0"
    with locked(folder.path / f".lock-{rank}", f"training into {short_path(folder.path)}"):
        step, max_steps = _begin(facts, folder, max_steps, resume)
        if (done := folder.read("summary")) and done["finished"] and folder.adapter.exists():
            say("That run has already finished.")
            return Trained(done, _export_command(facts, folder))
        facts.model.download()
        job = facts.training_job() | {
            "output": folder.path,
            "max_steps": max_steps,
            "resume_step": step,
            "supervisor": os.getpid(),
        }
        if not cluster and len(facts.gpus) > 1:
            say(f"Using one GPU; --nproc-per-node {len(facts.gpus)} would use them all.")
        python, start = facts.interpreter.executable, time.monotonic()
        launcher = cluster.launcher(python) if cluster else [python]
        variables = facts.training_variables(torchrun=cluster is not None)
        reply = client.call_ranks(launcher, "training.run", job, env=variables, supervise=True)
        device = () if facts.on_gpu else ("--device", "cpu")
        again = facts.command("train", "--resume", *device, *(cluster.flags if cluster else ()))
        result = _result(reply, again)
        summary = _summary(facts, folder, job, result) | {
            "seconds": round(time.monotonic() - start, 1)
        }
        evaluations = [
            (0, result["eval_loss_before"]),
            (result["steps"], result["eval_loss_after"]),
        ]
        atomic_write(
            folder.plot, loss_plot(result["losses"], [p for p in evaluations if p[1] is not None])
        )
        folder.write("summary", summary)
    if result["finished"]:
        return Trained(summary, _export_command(facts, folder))
    return Trained(summary, again, 128 + (reply.finished.forwarded or 15))


def _export_command(facts: Facts, folder: RunFolder) -> Command:
    return facts.command("export", "--adapter", short_path(folder.adapter))


def _begin(
    facts: Facts, folder: RunFolder, max_steps: int | None, resume: bool
) -> tuple[int, int | None]:
    """The step to go on from, and the step to stop at."""
    now, earlier = identity(facts), folder.read("run")
    step = max(folder.checkpoints, default=0) if resume else 0
    if step:
        if changed := [
            key for key, value in earlier.get("identity", {}).items() if now.get(key) != value
        ]:
            raise UserError(
                f"cannot resume: {changed[0]} has changed since the checkpoint",
                "change it back, or leave out --resume",
            )
        if not earlier:
            raise UserError(
                f"the checkpoints in {short_path(folder.path)} are not ours", "leave out --resume"
            )
        max_steps = max_steps or earlier["max_steps"]
        say(f"Resuming from step {step}.")
    elif resume:
        say("There is no checkpoint, so training starts from the beginning.")
    run = {
        "identity": now,
        "max_steps": max_steps,
        "epochs": facts.recipe.training.num_train_epochs,
    }
    continues = step and all(earlier.get(key) == value for key, value in run.items())
    if not continues and (aside := folder.set_aside(keep_checkpoints=bool(step))):
        say(f"The earlier run's files are now in {short_path(aside)}.")
    folder.write("run", run)
    return step, max_steps


def _result(reply: client.Reply, again: Command) -> Message:
    for message in reply.messages:
        if "diverged" in message:
            fix = "lower training.learning_rate, or use bf16 rather than fp16"
            raise UserError(f"{message['diverged']}, so training was stopped", fix)
        if "out_of_memory" in message:
            fix = "halve training.per_device_train_batch_size, or turn on gradient_checkpointing"
            raise UserError(message["out_of_memory"], fix)
        if "incomplete" in message:
            raise Damaged(message["incomplete"])
    if not reply.messages:
        if reply.finished.forwarded:
            raise UserError("stopped before it could save", again, 128 + reply.finished.forwarded)
        raise UserError(f"the trainer {reply.finished.ending}; its own words are above", again)
    return reply.messages[0]


def _summary(facts: Facts, folder: RunFolder, job: Message, result: Message) -> dict[str, Any]:
    packages = facts.environment.packages
    return {
        **result,
        "adapter": str(folder.adapter) if result["finished"] else None,
        "precision": job["precision"],
        "recipe": job["recipe"],
        "model_commit": facts.model.commit,
        "data": {scan.path.name: scan.sha256 for scan in facts.scans.both},
        "versions": {
            "gpuready": __version__,
            "python": dotted(facts.interpreter.version),
            "torch": str(facts.torch),
            **{name: str(packages[name].version) for name in STACK},
        },
        "hardware": {
            "device": facts.options.device,
            "gpus": [gpu.name for gpu in facts.gpus],
            "driver": facts.driver.version if facts.on_gpu else None,
            "cpus": os.cpu_count(),
        },
    }
