"""Why a model cannot be used, as the finding code that it becomes."""

from __future__ import annotations

from gpuready.base.errors import UserError


class ModelError(UserError):
    code: str


class Unavailable(ModelError):
    code = "model.unavailable"


class NotCached(Unavailable):
    """We were told not to use the network, so nothing is known against the model."""


class Damaged(ModelError):
    code = "model.damaged"

    def __init__(self, message: str, fix: str = "download or save the model again"):
        super().__init__(message, fix)


class NoTemplate(ModelError):
    code = "model.no-template"
