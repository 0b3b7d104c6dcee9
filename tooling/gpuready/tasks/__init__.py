"""The Invoke tasks. Each parses its flags and delegates, importing the rest only when it runs."""

from __future__ import annotations

from invoke.collection import Collection

from gpuready.tasks import chain, data, diagnose, engine, environment, tuning


def collection() -> Collection:
    """Every task of gpuready, for a project's `tasks.py` to expose."""
    return Collection(
        *chain.TASKS, *environment.TASKS, *data.TASKS, *diagnose.TASKS, *tuning.TASKS, *engine.TASKS
    )
