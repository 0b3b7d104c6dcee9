"""The checks of a config, whichever trainer it is for. `--quick` without one never loads them."""

from __future__ import annotations

from gpuready.checks import (
    bitsandbytes,
    config,
    corpus,
    data,
    data_cache,
    duration,
    effects,
    host,
    memory,
    model,
    observed,
    pins,
    prepared,
    proof,
    rehearsal,
    safety,
    saving,
    stack,
    steps,
    targets,
    triton,
)
from gpuready.checks.framework import Check, standing_alone
from gpuready.checks.machine_checks import MACHINE_CHECKS
from gpuready.facts import Facts

CONFIG_CHECKS: tuple[Check[Facts], ...] = (
    config.keys,
    config.together,
    data.settings,
    config.suits_gpu,
    model.files,
    stack.knows_model,
    model.precision,
    model.context,
    targets.match,
    model.vocabulary,
    model.suits_model,
    data.template,
    host.output,
    host.device,
    saving.token,
    host.memory,
    data.files,
    prepared.fresh,
    data.rows,
    data.rendering,
    data.length,
    data.tokens,
    data.split,
    data_cache.cache,
    steps.enough,
    data.duplicates,
    data.leakage,
    safety.probes,
    corpus.threshold,
    corpus.agreement,
    saving.resume,
    saving.sharded_save,
    host.disk,  # after the steps are counted
    rehearsal.runs,
    observed.batches,
    observed.result,
    memory.fits,
    duration.estimate,
    saving.checkpoints,  # after the time is estimated
)

# A command of the user's own has no files to read, so its rehearsal comes first and gives the plan.
_OF_FILES = (
    config.keys, data.settings, stack.knows_model, targets.match, model.vocabulary,
    model.suits_model, data.template, host.output, host.device, data.files, prepared.fresh,
    data.rows, data.rendering, data.length, data.tokens, data.split, data_cache.cache,
    data.duplicates, data.leakage, safety.probes, corpus.threshold, corpus.agreement,
)  # fmt: skip
_OF_PACKAGES = (stack.installed, stack.versions, bitsandbytes.binary, triton.compiler)
BEFORE_A_PLAN = standing_alone(
    [
        *(item for item in MACHINE_CHECKS if item not in (*_OF_PACKAGES, proof.stack_works)),
        rehearsal.runs,
    ]
)
FOR_EACH_TRAINING = standing_alone(
    [
        *_OF_PACKAGES,
        pins.pins,
        targets.match_modules,
        *(item for item in CONFIG_CHECKS if item not in (*_OF_FILES, rehearsal.runs)),
        effects.effects,
    ]
)
