"""Another trainer's run, cut down to two steps that stay within one temporary folder."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from gpuready.base import process
from gpuready.machine.interpreter import Interpreter
from gpuready.plan.run_plan import RunPlan
from gpuready.trainers.trainer import Launch, Trainer
from gpuready.workers.client import ALONE

CONFIG, MODEL = "config.yaml", "model"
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
class Trial:
    values: dict[str, Any]
    left_out: list[str]  # the user's keys that it does without


def make_trial(trainer: Trainer, plan: RunPlan, data: Mapping[str, Any], folder: Path) -> Trial:
    """`data` has the keys that name a sample of the rows. None removes a key."""
    file, on_gpu = trainer.file, plan.hardware.local_device == "cuda"
    needs_more = (*trainer.several_processes, *trainer.real_weights)
    needs_more += () if on_gpu else trainer.only_on_gpu
    changes = dict.fromkeys(needs_more) | trainer.trial_changes(plan, on_gpu) | dict(data)
    changes[trainer.model_key] = str(folder / MODEL)
    for key in filter(file.values.get, trainer.path_keys):
        changes[key] = str(file.resolve(file.values[key]))
    if (
        plan.lora
        and isinstance(pattern := plan.lora.targets.value, str)
        and re.search(r"\d", pattern)
    ):
        changes[plan.lora.targets.key] = (
            r".*\.(q|v|qkv)_proj"  # it may name layers that the copy lacks
        )
        needs_more += (plan.lora.targets.key,)
    values = {
        key: value
        for key, value in (file.values | changes).items()
        if value is not None or key not in changes
    }
    watched = dict.fromkeys((*needs_more, plan.attention.key, plan.precision.key))
    changed = (
        key for key in watched if file.values.get(key) and values.get(key) != file.values[key]
    )
    return Trial(values, list(changed))


def copy_companions(source: Path, folder: Path) -> None:
    """A model's tokenizer, templates and code, beside the small copy's own config and weights."""
    for file in (*source.glob("*"), *source.glob("additional_chat_templates/*")):
        target = folder / file.relative_to(source)
        is_own = file.name in ("config.json", "generation_config.json")
        if file.is_file() and not is_own and not _WEIGHTS.search(file.name):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def run_trial(
    launch: Launch, trial: Trial, plan: RunPlan, python: Interpreter, folder: Path, timeout: float
) -> process.Finished:
    (folder / CONFIG).write_text(yaml.safe_dump(trial.values, sort_keys=False), encoding="utf-8")
    scripts, home = python.executable.parent, folder / "home"
    home.mkdir()
    variables: dict[str, str | None] = {
        **dict.fromkeys(filter(_REMOVED.fullmatch, os.environ)),
        **ALONE,
        **plan.hardware.first(1).variables,
        **_SILENT,
        **launch.variables,
        "HOME": str(home),
        "TMPDIR": str(home),
        "PYTHONUSERBASE": str(python.user_site.parents[2]),  # which HOME would have moved
        "PYTHONPATH": str(Path.cwd()),  # for a plugin or a dataset format of the user's own
        "PATH": os.pathsep.join([str(scripts), os.environ.get("PATH", "")]),
    }
    command = [str(python.executable), *launch.words]
    return process.run(command, env=variables, cwd=folder, timeout=timeout)


def read_losses(folder: Path) -> list[float]:
    """From the checkpoint that a trial saves at its end."""
    states = sorted(folder.glob("output/checkpoint-*/trainer_state.json"))
    history = json.loads(states[-1].read_bytes())["log_history"] if states else []
    return [float(entry["loss"]) for entry in history if "loss" in entry]
