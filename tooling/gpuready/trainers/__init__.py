"""The trainers whose configs we read. Each package's `trainer.TRAINER` is a `Trainer`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from gpuready.base.errors import UserError
from gpuready.base.suggestions import suggest
from gpuready.plan.hardware import Hardware
from gpuready.project import USUAL_NAMES, Project

if TYPE_CHECKING:
    from gpuready.machine.environment import Environment
    from gpuready.trainers.trainer import Trainer

# Packages, by the name that --trainer takes. Of those that know a file best, the first gets it.
TRAINERS = {
    "gpuready": "recipe",
    "axolotl": "axolotl",
    "llamafactory": "llamafactory",
    "trl": "trl",
}
_MOST_OFFERED = 20  # YAML files that are opened in search of a config


def trainer_class(name: str) -> type[Trainer]:
    if name not in TRAINERS:
        raise UserError(f"--trainer cannot be {name!r:.80}", suggest(name, TRAINERS))
    found: type[Trainer] = importlib.import_module(f"{__name__}.{TRAINERS[name]}.trainer").TRAINER
    return found


def recognise(project: Project) -> type[Trainer]:
    """Our own trainer also answers for no file at all, and for one that no trainer claims."""
    if project.words:
        from gpuready.trainers.command.trainer import OwnCommand

        return OwnCommand
    named = trainer_class(project.named_trainer) if project.named_trainer else None
    if (config := project.other_config) is None:
        return trainer_class("gpuready")
    return named or max(map(trainer_class, TRAINERS), key=lambda kind: kind.claims(config.value))


def open_trainer(
    project: Project,
    *,
    offline: bool = False,
    environment: Callable[[], Environment | None] = lambda: None,
) -> Trainer:
    """`environment` gives the one that the run will use, if there is one. Finding it is work."""
    return recognise(project)(project, offline, environment)


def offered_config(project: Project) -> str | None:
    """With no config, the file in the working folder that was probably meant."""
    files = [] if project.has_run else sorted(Path.cwd().glob("*.y*ml"))
    named = [file for file in files if file.name in USUAL_NAMES and file.is_file()]
    likely = named or filter(_describes_a_run, files[:_MOST_OFFERED])
    return next((file.name for file in likely), None)


def _describes_a_run(file: Path) -> bool:
    try:
        return bool(open_trainer(Project.find(file), offline=True).read(Hardware()).plan)
    except (OSError, UserError):
        return False
