"""From a preflight that passed to the run that it judged."""

from __future__ import annotations

from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.checks.commands import python_flag, trainer_command
from gpuready.checks.verdict import run_flags
from gpuready.facts import Facts
from gpuready.training.train import Run


def require_our_trainer(facts: Facts) -> None:
    """An error, since a script that goes on after `train` expects a trained model."""
    if trainer := facts.trainer:
        raise UserError(
            f"{short_path(trainer.file.path)} is for {trainer.title}, which has its own command",
            trainer_command(facts),
        )
    facts.project.require_recipe()


def judged_run(facts: Facts) -> Run:
    return Run(
        facts.plan, facts.inputs, facts.environment, python_flag(facts), run_flags(facts.options)
    )
