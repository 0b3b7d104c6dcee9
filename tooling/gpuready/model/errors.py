"""Why a model cannot be used, as the finding code that it becomes."""

from __future__ import annotations

from typing import Any

from gpuready.base.errors import UserError


class ModelError(UserError):
    code: str


class Unavailable(ModelError):
    code = "model.unavailable"


class IsAdapter(Unavailable):
    def __init__(self, name: str, adapter_config: dict[str, Any]):
        base = adapter_config.get("base_model_name_or_path") or "another model"
        super().__init__(
            f"{name} is an adapter for {base}, not a whole model",
            f"name {base} instead; to build on the adapter, merge it into that model first",
        )


class NotCached(Unavailable):
    """We were told not to use the network, so nothing is known against the model."""


class Damaged(ModelError):
    code = "model.damaged"

    def __init__(self, message: str, fix: str = "download or save the model again"):
        super().__init__(message, fix)


class NoFastTokenizer(Damaged):
    """transformers may still make one, from a SentencePiece or tiktoken file."""


class UnknownEndToken(ModelError):
    code = "config.bad-value"


class NoTemplate(ModelError):
    code = "model.no-template"
