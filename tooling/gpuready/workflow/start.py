"""From a preflight that passed to the run that it judged."""

from __future__ import annotations

from gpuready.checks.facts import Facts
from gpuready.checks.remedies import python_flag
from gpuready.checks.verdict import run_flags
from gpuready.training.train import Run


def judged_run(facts: Facts) -> Run:
    return Run(
        facts.plan, facts.inputs, facts.environment, python_flag(facts), run_flags(facts.options)
    )
