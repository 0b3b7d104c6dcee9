"""Why the engine cannot run a model."""

from __future__ import annotations

from gpuready.base.errors import UserError


class Unsupported(UserError):
    """The model may be sound, but the engine would not run it correctly."""

    def __init__(self, what: str, fix: str = "run this model with transformers instead"):
        super().__init__(f"the engine does not support {what}", fix)
