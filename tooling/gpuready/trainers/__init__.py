"""The trainers whose configs we read: ours in `native`, and a package for each other."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuready.project import Project
    from gpuready.trainers.source import Source
    from gpuready.trainers.trainer import Trainer


def trainer_class(name: str) -> type[Trainer]:
    found: type[Trainer] = importlib.import_module(f"{__name__}.{name}.trainer").TRAINER
    return found


def open_trainer(project: Project, source: Source | None) -> Trainer | None:
    """For a project whose config is another trainer's."""
    if not (project.recipe_path and (config := project.other_config)):
        return None
    from gpuready.trainers.config_file import ConfigFile

    file = ConfigFile(project.recipe_path, config.document)
    return trainer_class(config.trainer)(file, project.named_method, source)
