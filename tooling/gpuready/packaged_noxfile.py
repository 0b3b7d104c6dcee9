"""The noxfile that our tasks use, so that a project needs none of its own."""

from __future__ import annotations

import nox

from gpuready import sessions
from gpuready.run_nox import TRAINING_SESSION

sessions.register()


@nox.session(name=TRAINING_SESSION, venv_backend="virtualenv", default=False)
def training_environment(session: nox.Session) -> None:
    """An empty virtualenv. `setup` fills it in one transaction, which `session.install` is not."""
    session.log(f"made {session.virtualenv.location}")
