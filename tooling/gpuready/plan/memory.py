"""What a run needs of memory and disk at the least, from the shapes of its weights alone."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from gpuready.model.layers import (
    Shapes,
    adaptable,
    adapter_parameters,
    is_quantized_on_loading,
    targeted,
)
from gpuready.plan.run_plan import RunPlan
from gpuready.workers.messages.memory import is_trained

_SHRINKS_WEIGHTS = "offload|use_kt|quant|gptq|device_map|memory|plugins|init_kwargs"


def least_for_weights(plan: RunPlan, shapes: Shapes) -> int:
    """On one device that holds the whole model."""
    whole = 4 if (plan.weights_dtype or plan.precision.value) == "float32" else 2
    bits = plan.quantization.bits.value
    return int(
        sum(
            math.prod(shape)
            * (bits / 8 if bits and is_quantized_on_loading(name, shape) else whole)
            for name, shape in shapes.items()
        )
    )


def trained_parameters(plan: RunPlan, shapes: Shapes) -> int:
    """The least, where the plan does not say which they are."""
    if plan.lora is None:
        if plan.unmodelled or (plan.other_adapter and plan.trained_names is None):
            return 0
        return sum(math.prod(s) for n, s in shapes.items() if is_trained(n, plan.trained_names))
    lora, layers = plan.lora, adaptable(shapes)
    saved = targeted(lora.modules_to_save.value, shapes) if lora.modules_to_save else {}
    whole = sum(math.prod(layers[name]) for names in saved.values() for name in names)
    return adapter_parameters(lora.targets.value, lora.rank.value, shapes) + whole


def least_on_each_gpu(plan: RunPlan, shapes: Shapes) -> int:
    """A bound that needs no trace: weights, and a trained model's gradients in half precision."""
    keys = " ".join(setting.key for setting in plan.unmodelled)
    sharding = plan.sharding
    if re.search(_SHRINKS_WEIGHTS, keys) or (sharding and sharding.offloads_weights):
        return 0
    stage = 3 if re.search("parallel|shard", keys) else sharding.stage if sharding else 0
    gradients = 0 if plan.lora or stage >= 2 else 2 * trained_parameters(plan, shapes)
    if sharding and sharding.library.value == "deepspeed":
        plan = replace(plan, weights_dtype=None)
    weights = least_for_weights(plan, shapes)
    if plan.splits_layers:
        return (weights + gradients) // max(len(plan.gpus), 1)
    return (weights // plan.hardware.world_size if stage == 3 else weights) + gradients


def offloaded_bytes(plan: RunPlan, shapes: Shapes) -> int:
    """What one node keeps in RAM: float32 weights, gradients and Adam's two moments."""
    sharding = plan.sharding
    if not sharding or not sharding.offloads_optimizer:
        return 0
    weights = least_for_weights(plan, shapes) if sharding.offloads_weights and plan.lora else 0
    return (16 * trained_parameters(plan, shapes) + weights) // plan.hardware.nodes


def bytes_written(plan: RunPlan, shapes: Shapes, written: int, present: int = 0) -> int:
    """The most that the run adds to the disk, if it writes that many checkpoints."""
    weight = 4 if plan.lora or plan.trains_in_float32 or plan.weights_dtype == "float32" else 2
    moments = 2 if "8bit" in plan.optimizer.value else 2 * weight
    checkpoint = weight + moments
    if plan.saving.only_model and plan.saving.only_model.value:
        checkpoint = weight
    elif plan.sharding and "8bit" not in plan.optimizer.value:
        checkpoint = 14 if plan.sharding.library.value == "deepspeed" else 12  # all in float32
    limit = plan.saving.limit.value
    kept = min(written, max(limit - present, 0)) if limit else written
    # A checkpoint is written before the oldest goes, and the result after that.
    return trained_parameters(plan, shapes) * (
        kept * checkpoint + (checkpoint if written > kept else weight)
    )
