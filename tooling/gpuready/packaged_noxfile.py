"""The noxfile that our tasks use, so that a project needs none of its own."""

from __future__ import annotations

import nox
from nox.virtualenv import VirtualEnv

from gpuready import sessions
from gpuready.run_nox import TRAINING_SESSION

sessions.register()


@nox.session(name=TRAINING_SESSION, venv_backend="none", default=False)
def training_environment(session: nox.Session) -> None:
    """An empty virtualenv. `setup` fills it in one transaction, which `session.install` is not."""
    # Not the session's own virtualenv, which nox renames to a hash when its path is long.
    VirtualEnv(session.posargs[0], venv_backend="virtualenv", reuse_existing=False).create()
