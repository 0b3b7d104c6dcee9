"""The Invoke tasks. Each parses its flags and delegates, importing the rest only when it runs."""

from __future__ import annotations

from collections.abc import Mapping

from invoke.collection import Collection
from invoke.tasks import Task

from gpuready.tasks import (
    chain,
    data,
    diagnose,
    engine,
    environment,
    evaluate,
    fit,
    gpu_check,
    logs,
    scaffold,
    tuning,
)


def collection(module: Mapping[str, object] | None = None) -> Collection:
    """Every task of gpuready. Given a `tasks.py`'s `globals()`, its own too, and those win."""
    module = module or {}
    declared = module.get("ns", module.get("namespace"))
    own = [value for value in module.values() if isinstance(value, Task)]
    tasks = declared if isinstance(declared, Collection) else Collection(*own)
    before_training = (fit, scaffold, chain, environment, data, diagnose, gpu_check)
    for group in (*before_training, tuning, evaluate, logs, engine):
        for task in group.TASKS:
            if tasks.transform(task.name) not in {*tasks.tasks, *tasks.collections}:
                tasks.add_task(task)
    return tasks
