"""The checks of a recipe or another trainer's config. `--quick` without one never loads them."""

from __future__ import annotations

from gpuready.checks import (
    config,
    corpus,
    data,
    duration,
    host,
    memory,
    model,
    output,
    rehearsal,
    safety,
    steps,
    targets,
    trainer_config,
    trainer_data,
    trainer_rehearsal,
    trainer_stack,
)
from gpuready.checks.framework import Check
from gpuready.checks.machine_checks import MACHINE_CHECKS
from gpuready.facts import Facts

RECIPE_CHECKS: tuple[Check[Facts], ...] = (
    config.recipe,
    config.suits_gpu,
    model.files,
    model.precision,
    model.context,
    targets.match,
    model.tokenizer,
    model.template,
    output.usable,
    host.disk,
    host.memory,
    data.files,
    data.fresh,
    data.rows,
    data.rendering,
    data.length,
    data.tokens,
    steps.enough,
    data.duplicates,
    data.leakage,
    safety.probes,
    corpus.threshold,
    corpus.agreement,
    rehearsal.runs,
    memory.fits,
    duration.estimate,
)
# For another trainer's config. Its stack takes the place of ours.
_TRAINER_STACK = {item.id: item for item in trainer_stack.CHECKS}
TRAINER_CHECKS: tuple[Check[Facts], ...] = (
    trainer_config.readable,
    *(_TRAINER_STACK.get(item.id, item) for item in MACHINE_CHECKS),
    trainer_config.keys,
    trainer_config.options,
    trainer_data.settings,
    config.suits_gpu,
    model.files,
    trainer_stack.knows_model,
    model.precision,
    model.context,
    targets.match,
    model.tokenizer,
    trainer_config.suits_model,
    *trainer_data.CHECKS,
    steps.enough_for_trainer,
    host.disk,
    host.memory,
    trainer_rehearsal.runs,
    memory.fits_for_trainer,
    duration.estimate,
)
