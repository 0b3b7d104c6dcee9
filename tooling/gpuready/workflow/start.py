"""From a preflight that did not fail to the run that it judged."""

from __future__ import annotations

from collections.abc import Sequence

from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.facts import Facts
from gpuready.findings import Finding
from gpuready.training.train import Run


def require_our_trainer(facts: Facts) -> None:
    """An error, since a script that goes on after `train` expects a trained model."""
    plan, trainer = facts.plan, facts.trainer
    if trainer.program:
        problem = f"{short_path(plan.config)} is for {trainer.title}, which has its own command"
        raise UserError(problem, facts.commands.start(plan))


def judged_run(facts: Facts, findings: Sequence[Finding] = ()) -> Run:
    plan, flags = facts.plan.settled_by(findings), facts.options.run_flags
    return Run(plan, facts.trainer, facts.environment, facts.commands.python_flag(), flags)
