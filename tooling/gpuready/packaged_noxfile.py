"""The noxfile that `all` uses, so that a project needs none of its own."""

from gpuready import sessions

sessions.register()
