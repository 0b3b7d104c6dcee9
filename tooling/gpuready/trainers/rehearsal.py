"""Another trainer's own command, for two steps on a small copy of the model in a scratch folder."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpuready.base import process
from gpuready.base.commands import short_path
from gpuready.base.files import atomic_write
from gpuready.data.scan import DataScan
from gpuready.findings import Finding, failed, passed, skipped
from gpuready.machine.proofs import WORKER_TIMEOUT, Proofs
from gpuready.model.files import ModelFiles
from gpuready.plan.jobs import model_job
from gpuready.plan.precision import loaded_dtype
from gpuready.plan.run_plan import RunPlan
from gpuready.trainers.config_rows import ConfigRows
from gpuready.workers import client
from gpuready.workers.messages.training import SMALL_COPY, CopyRequest

CONFIG, _MODEL = "config.yaml", "model"
# Its logits have the real vocabulary, so rows are kept to this many tokens.
_LONGEST_ROW = {"cpu": 512, "cuda": 4096}
_SEQUENCES = 8
_TIMEOUT = 2 * WORKER_TIMEOUT
_SILENT = {
    "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1", "AXOLOTL_DO_NOT_TRACK": "1", "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled", "COMET_MODE": "DISABLED", "PYTHONDONTWRITEBYTECODE": "1",
}  # fmt: skip
# Credentials, trackers, other hubs and launchers; and every cache, which then falls under HOME.
_REMOVED = re.compile(
    r"(HF|HUGGING_?FACE|WANDB|MLFLOW|COMET|SWANLAB|TRACKIO|CLEARML|NEPTUNE|MODELSCOPE|XDG)_.*"
    r"|.*_CACHE(_DIR|_PATH)?|TORCH_HOME|TORCH_EXTENSIONS_DIR|TRITON_HOME|MPLCONFIGDIR"
    r"|USE_(RAY|MODELSCOPE_HUB|OPENMIND_HUB)|FORCE_TORCHRUN|ACCELERATE_.*"
)
_WEIGHTS = re.compile(r"\.(safetensors|bin|pth?|gguf|h5|msgpack|onnx|index\.json)$")


@dataclass(frozen=True)
class Script:
    """What one trainer needs for two steps, in one process, that write only under its folder."""

    arguments: list[str]  # for Python
    changes: dict[str, Any]  # to the config; None removes a key
    without: Sequence[str]  # keys that need several processes, the real weights or a GPU


@dataclass(frozen=True)
class Rehearsal:
    script: Script
    rules: ConfigRows
    plan: RunPlan
    model: ModelFiles
    companions: list[Path]  # folders with the tokenizer, templates and code of the model
    proofs: Proofs


def rehearse(run: Rehearsal, data: DataScan) -> Finding | client.Reply[Any]:
    return skipped(f"{run.plan.title} is not rehearsed")


def _config(
    run: Rehearsal, datasets: Mapping[str, Any], folder: Path
) -> tuple[dict[str, Any], list[str]]:
    """The rehearsal's own, and the user's keys that it does without."""
    plan, written, watched = run.plan, run.rules.file.values, [*run.script.without]
    changes = dict.fromkeys(watched) | run.script.changes | dict(datasets)
    changes[plan.base_model.key] = str(folder / _MODEL)
    targets = plan.lora.targets if plan.lora else None
    if targets and isinstance(targets.value, str) and re.search(r"\d", targets.value):
        changes[targets.key] = r".*\.(q|v|qkv)_proj"  # it may name layers that the copy lacks
        watched.append(targets.key)
    values = {
        key: value
        for key, value in (written | changes).items()
        if value is not None or key not in changes
    }
    keys = dict.fromkeys((*watched, plan.attention.key, plan.precision.key))
    return values, [key for key in keys if written.get(key) and values.get(key) != written[key]]


def _copy_companions(source: Path, folder: Path) -> None:
    for file in (*source.glob("*"), *source.glob("additional_chat_templates/*")):
        target = folder / file.relative_to(source)
        is_own = file.name in ("config.json", "generation_config.json")
        if file.is_file() and not is_own and not _WEIGHTS.search(file.name):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def _train(run: Rehearsal, folder: Path, left_out: list[str]) -> Finding | client.Reply[Any]:
    plan, model, device = run.plan, run.model, run.plan.hardware.local_device
    as_saved = loaded_dtype(replace(plan, weights_dtype="auto", sharding=None), model.config)
    request: CopyRequest = {
        "model": model_job(plan, model, "cpu"),
        "shapes": {} if "quantization_config" in model.config else model.weights.shapes,
        "dtype": as_saved if device == "cuda" else "float32",
        "folder": str(folder / _MODEL),
    }
    python = run.proofs.environment.interpreter.executable
    copy = client.call(python, SMALL_COPY, request, timeout=WORKER_TIMEOUT, env=client.WITHOUT_GPU)
    if copy.error and copy.error["code"]:
        return copy
    if copy.problem or not (layers := copy.result()["layers"]):
        return skipped(f"no small copy of the model runs: {copy.problem or 'each one failed'}")
    done = _start(run, folder)
    if done.timed_out:
        return skipped(f"{plan.title} did not take two steps in {_TIMEOUT // 60} minutes")
    if not done.ok:
        return _failure(run, done)
    if not (losses := _losses(folder)):
        detail = f"{plan.title} ended without taking a step: {done.tail()}"
        return failed("run.rehearsal-failed", detail, _see_log(run, done))
    if not all(math.isfinite(loss) for loss in losses) or not any(losses):
        detail = f"in {plan.title}, a small copy's first losses are {', '.join(map(str, losses))}"
        return failed("run.rehearsal-failed", detail, _see_log(run, done))
    without = f", without {', '.join(left_out)}" if left_out else ""
    return passed(f"{plan.title} trains and saves a {layers}-layer copy on {device}{without}")


def _start(run: Rehearsal, folder: Path) -> process.Finished:
    python = run.proofs.environment.interpreter
    (home := folder / "home").mkdir()
    variables: dict[str, str | None] = {
        **dict.fromkeys(filter(_REMOVED.fullmatch, os.environ)),
        **client.ALONE,
        **run.plan.hardware.first(1).variables,
        **_SILENT,
        "HOME": str(home),
        "TMPDIR": str(home),
        "PYTHONUSERBASE": str(python.user_site.parents[2]),  # which HOME would have moved
        "PYTHONPATH": str(Path.cwd()),  # for a plugin or a dataset format of the user's own
        "PATH": os.pathsep.join([str(python.executable.parent), os.environ.get("PATH", "")]),
    }
    command = [str(python.executable), *run.script.arguments]
    return process.run(command, env=variables, cwd=folder, timeout=_TIMEOUT)


def _losses(folder: Path) -> list[float]:
    """From the checkpoint that a rehearsal saves at its end."""
    states = sorted(folder.glob("output/checkpoint-*/trainer_state.json"))
    history = json.loads(states[-1].read_bytes())["log_history"] if states else []
    return [float(entry["loss"]) for entry in history if "loss" in entry]


def _failure(run: Rehearsal, done: process.Finished) -> Finding:
    from gpuready.findings.logs import cause_in
    from gpuready.findings.signatures import UNKNOWN

    title, log = run.plan.title, _see_log(run, done)
    if (cause := cause_in(done.stdout + done.stderr)) is None:
        return failed("run.rehearsal-failed", f"{title} {done.ending}: {done.tail():.300}", log)
    detail, fix = f"{title} stops: {cause.root.text:.300}", cause.fix(run.plan.keys)
    if cause.code == "model.unavailable":  # it wanted more than the model and the data
        return skipped(f"a rehearsal is offline, and {detail}", log)
    code = "run.rehearsal-failed" if cause.code == UNKNOWN else cause.code
    return failed(code, detail, f"{fix}; {log}" if fix else log)


def _see_log(run: Rehearsal, done: process.Finished) -> str:
    log = run.proofs.project.state() / "rehearsal.log"
    atomic_write(log, done.stdout + done.stderr)
    return f"see its whole output in {short_path(log)}"
