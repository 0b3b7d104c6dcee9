"""The checks of a config, whichever trainer it is for. `--quick` without one never loads them."""

from __future__ import annotations

from gpuready.checks import (
    config,
    corpus,
    data,
    data_cache,
    duration,
    host,
    memory,
    model,
    prepared,
    rehearsal,
    safety,
    saving,
    stack,
    steps,
    targets,
)
from gpuready.checks.framework import Check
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
    memory.fits,
    duration.estimate,
)
