"""The precision of a model's weights, and which models cannot train in fp16."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gpuready.plan.run_plan import RunPlan
from gpuready.workers.messages.training import Dtype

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


def loaded_dtype(plan: RunPlan, config: Mapping[str, Any]) -> Dtype:
    """Of the weights that are not quantized."""
    if plan.sharding and plan.sharding.library.value == "deepspeed":
        return plan.precision.value  # it casts the model
    if plan.weights_dtype != "auto":
        return plan.weights_dtype or plan.precision.value
    saved = config.get("dtype") or config.get("torch_dtype")
    return saved if saved in ("bfloat16", "float16") else "float32"


def saved_bits(config: Mapping[str, Any]) -> int | None:
    """For a model that was saved quantized, and stays so in training."""
    quantized = config.get("quantization_config") or {}
    if quantized.get("load_in_4bit") or quantized.get("load_in_8bit"):
        return 4 if quantized.get("load_in_4bit") else 8
    return quantized.get("bits") if quantized.get("bits") in (4, 8) else None
