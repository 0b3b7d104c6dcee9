"""Which models cannot train in fp16."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# Trained in bf16, their activations pass 65,504, the largest number that fp16 holds.
_OVERFLOW_FP16 = {
    "gemma3": "Gemma 3",
    "gemma3_text": "Gemma 3",
    "gemma3n": "Gemma 3n",
    "gemma3n_text": "Gemma 3n",
}


def overflows_fp16(config: Mapping[str, Any]) -> str | None:
    """The family's name, if it does."""
    return _OVERFLOW_FP16.get(str(config.get("model_type")))
