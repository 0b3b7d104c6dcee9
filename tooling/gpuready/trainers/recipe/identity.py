"""What must stay the same for a checkpoint to continue a recipe's run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec

from gpuready.base.files import hash_file
from gpuready.data.outputs import Outputs
from gpuready.plan.run_plan import RunPlan
from gpuready.project import Project
from gpuready.recipe.schema import Model, Recipe
from gpuready.trainers.trainer import Trainer

# These may change between a checkpoint and its resumption without changing what is learnt.
_FREE_TO_CHANGE = (
    "output_dir", "logging_steps", "save_steps", "save_total_limit", "gradient_checkpointing",
    "num_train_epochs", "max_steps", "eval_steps", "report_to", "sharding",
)  # fmt: skip


def hash_data(project: Project) -> dict[Path, str]:
    outputs = Outputs.of(project, project.require_recipe().data)
    return {path: hash_file(path) for path in (outputs.train, outputs.eval) if path.is_file()}


def identity_of(trainer: Trainer, plan: RunPlan, data: dict[Path, str]) -> dict[str, Any]:
    return _settings(trainer.project.require_recipe()) | {
        "the data": list(data.values()),
        "the tokenizer": trainer.tokenizer.fingerprint,
        "the number of processes": plan.hardware.world_size,
    }


def changes(earlier: dict[str, Any], identity: dict[str, Any]) -> dict[str, Any]:
    """Since that run.json, with their values then. A key that is newer than it had its default."""
    then = _settings(Recipe(model=Model(base_model=""))) | earlier.get("identity", {})
    return {key: then.get(key) for key, value in identity.items() if then.get(key) != value}


def _settings(recipe: Recipe) -> dict[str, Any]:
    sections = msgspec.json.decode(msgspec.json.encode(recipe))  # as they are stored
    return {
        f"{section}.{key}": value
        for section in ("model", "quantization", "lora", "training")
        for key, value in sections[section].items()
        if key not in _FREE_TO_CHANGE
    }
