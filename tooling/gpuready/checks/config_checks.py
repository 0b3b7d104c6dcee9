"""The checks of a config, whichever trainer it is for. `--quick` without one never loads them."""

from __future__ import annotations

from gpuready.checks import (
    config,
    corpus,
    data,
    duration,
    host,
    memory,
    model,
    observed,
    prepared,
    rehearsal,
    safety,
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
    host.disk,
    host.memory,
    data.files,
    prepared.fresh,
    data.rows,
    data.rendering,
    data.length,
    data.tokens,
    data.split,
    steps.enough,
    data.duplicates,
    data.leakage,
    safety.probes,
    corpus.threshold,
    corpus.agreement,
    rehearsal.runs,
    observed.batches,
    observed.result,
    memory.fits,
    duration.estimate,
)
