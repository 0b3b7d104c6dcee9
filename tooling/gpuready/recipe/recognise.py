"""Whose config a file is, or else what it is for."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuready.base.suggestions import closest

if TYPE_CHECKING:
    from gpuready.recipe.document import Document

TITLES = {"axolotl": "axolotl", "llamafactory": "LLaMA-Factory", "trl": "TRL"}
PROGRAMS = {"axolotl": "axolotl", "llamafactory": "llamafactory-cli", "trl": "trl"}
OURS = "gpuready"
TRAINERS = (OURS, *TITLES)

_SCRIPTS = {".py": "a Python script", ".ipynb": "a notebook", ".sh": "a shell script"}
_OUR_SECTIONS = ("model", "data", "lora", "training", "env", "engine")
# Left to right, the first trainer with one of its signs.
_SIGNS = {
    "axolotl": {"base_model", "sequence_len"},
    "llamafactory": {"stage", "finetuning_type", "template", "cutoff_len", "peft_config"},
    "trl": {"model_name_or_path", "dataset_name", "per_device_train_batch_size"},
}
_SIDE_FILES = {
    "distributed_type": "an accelerate config",
    "zero_optimization": "a DeepSpeed config",
    "train_micro_batch_size_per_gpu": "a DeepSpeed config",
    "gpu_count": "a cloud config",
    "architectures": "a model's config",
}
_SCHEDULE = {"learning_rate", "num_train_epochs", "max_steps", "per_device_train_batch_size"}
_NAME_ANOTHER = "name the training config with --config"


class OtherConfig(NamedTuple):
    trainer: str
    document: Document

    @property
    def title(self) -> str:
        return TITLES[self.trainer]


class NotTraining(NamedTuple):
    what: str  # follows the file's name
    fix: str = _NAME_ANOTHER


def program(path: Path) -> NotTraining | None:
    if path.suffix not in _SCRIPTS:
        return None
    return NotTraining(
        f"is {_SCRIPTS[path.suffix]}, and only config files can be read",
        "call `gpuready.preflight().exit_unless_ready()` at the top of the script to check the"
        " machine, and start it with `gpuready watch -- COMMAND`",
    )


def recognise(values: Any, named: str | None = None) -> str | NotTraining:
    """The trainer. What is not even a mapping is left to the recipe's reader to explain."""
    if not isinstance(values, dict) or not values:
        return OURS
    trainer = named or _trainer_of(values)
    if trainer == "llamafactory":
        return _other_use_of_llamafactory(values) or trainer
    if trainer:
        return trainer
    if kind := next((kind for key, kind in _SIDE_FILES.items() if key in values), None):
        return NotTraining(f"is {kind}, which describes no run by itself")
    if any(closest(key, _OUR_SECTIONS) for key in values):
        return OURS
    return NotTraining(
        "is not a training config of gpuready, axolotl, LLaMA-Factory or TRL",
        f"{_NAME_ANOTHER}, or its trainer with --trainer",
    )


def _trainer_of(values: dict[str, Any]) -> str | None:
    # TRL's files have an `env` too.
    if any(isinstance(values.get(section), dict) for section in _OUR_SECTIONS[:4]):
        return OURS
    if {"model", "train_dataset"} <= values.keys():
        return "llamafactory"
    return next((trainer for trainer, signs in _SIGNS.items() if signs & values.keys()), None)


def _other_use_of_llamafactory(values: dict[str, Any]) -> NotTraining | None:
    if values.get("train_dataset"):
        return None
    adapter = values.get("peft_config")
    if not values.get("do_train"):
        if "export_dir" in values or (isinstance(adapter, dict) and "export_dir" in adapter):
            return NotTraining("is for LLaMA-Factory's export, and trains nothing")
        if values.get("do_predict") or (values.get("do_eval") and "dataset" not in values):
            return NotTraining("is for LLaMA-Factory's evaluation, and trains nothing")
        if "dataset" in values:
            return NotTraining("trains nothing without do_train", "set do_train: true")
        return NotTraining("is for LLaMA-Factory's inference, and trains nothing")
    if values.get("tokenized_path") and not _SCHEDULE & values.keys():
        return NotTraining("only tokenizes data: it has tokenized_path, and no training settings")
    return None
