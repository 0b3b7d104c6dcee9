"""The noxfile that `all` uses, so that a project needs none of its own."""

import logging

from gpuready import sessions

# `all` names each step and its result itself, so nox speaks only of a crash.
logging.getLogger("nox").addFilter(lambda record: bool(record.exc_info))

sessions.register()
