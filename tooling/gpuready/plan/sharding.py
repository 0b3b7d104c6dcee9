"""What each GPU holds of the weights, their gradients and the optimizer, whatever the batch."""

from __future__ import annotations

import re
from typing import NamedTuple

from gpuready.plan.run_plan import RunPlan, Sharding
from gpuready.workers.messages.memory import Sizes, Trace

# Of 4-bit weights' bytes, those of their scales, which every GPU keeps whole.
_SCALES = {True: 0.03, False: 0.11}
_FOREACH = ("adamw_torch", "adamw_hf", "adam", "adamw", "rmsprop", "adagrad")
_LIVE_PARAMETERS = 10**9  # that ZeRO-3 keeps gathered, by default


class Held(NamedTuple):
    """In bytes."""

    frozen: float
    trained: float
    optimizer: float
    gradients: float  # once they are all there
    update: float  # what the optimizer's step takes beside
    reference: float = 0
    buckets: float = 0  # in which gradients are exchanged
    # Weights that are gathered whole: as a batch starts, in a layer, and at the loss.
    gathered: tuple[float, float, float] = (0, 0, 0)
    paged: float = 0  # the optimizer's state, if it is on the GPU only while there is room


def bytes_of(sizes: Sizes) -> int:
    return sizes["frozen"] + sizes["trained"]


def on_each_gpu(plan: RunPlan, trace: Trace, width: int) -> Held:
    """`width` is that of a hidden state."""
    whole, count = trace["model"], trace["model"]["trained_parameters"]
    # With an adapter, turning it off gives the reference.
    reference = bytes_of(whole) if plan.has_reference and not plan.lora else 0
    if plan.trains_in_float32 and not plan.sharding:
        reference //= 2
    if plan.sharding:
        held = _sharded(plan, plan.sharding, trace, width, reference)
    else:
        trained = whole["trained"]
        state, update = _optimizer(plan, trace, trained / max(count, 1))
        held = Held(whole["frozen"], trained, state, trained, update, reference)
        if plan.splits_layers:  # whole layers go to each GPU, so one may get a layer more
            share = 1 / max(len(plan.gpus), 1)
            share = min(share + bytes_of(trace["layer"]) / bytes_of(whole), 1)
            held = held._replace(**{name: getattr(held, name) * share for name in Held._fields[:6]})
        elif plan.hardware.world_size > 1:
            held = held._replace(buckets=trained)  # DDP's
    if plan.optimizer.value.startswith("paged"):
        return held._replace(optimizer=0, paged=held.optimizer)
    return held


def _optimizer(plan: RunPlan, trace: Trace, each: float) -> tuple[float, float]:
    """Its state, and its step's own memory. torch's keep `each` bytes, as the weight has."""
    name, count = plan.optimizer.value, trace["model"]["trained_parameters"]
    moments = 3 if "ademamix" in name else 2 if "adam" in name else 1
    if name in ("sgd", "adafactor"):
        moments = 0
    if stated := re.search(r"(4|8|32)bit", name):
        state = count * int(stated[1]) / 8
        if stated[1] == "8":  # transformers leaves an embedding's in 32 bits
            state += 3 * trace["embedding"]["trained_parameters"]
        return moments * state, 0
    if name == "adafactor":  # a weight at a time, with its gradient and update in float32
        return 0, 12 * min(trace["largest_weight"], count)
    return moments * count * each, count * each * (name in _FOREACH)


def _sharded(plan: RunPlan, sharding: Sharding, trace: Trace, width: int, reference: int) -> Held:
    gpus, stage, whole = plan.hardware.world_size, sharding.stage, trace["model"]
    count, trained = whole["trained_parameters"], float(whole["trained"])
    is_fsdp, buckets = sharding.library.value == "fsdp", 0.0
    if is_fsdp:
        # Under mixed precision accelerate keeps what trains, and so its gradients, in float32.
        if plan.autocasts and plan.precision.value != "float32":
            trained = 4 * count
        state, update = _optimizer(plan, trace, trained / max(count, 1))
    else:
        # DeepSpeed updates float32 copies, for which it flattens the gradients and casts them.
        each = 4 if plan.precision.value == "float32" else 2
        state, update = _optimizer(plan, trace, 4)
        trained, state, update = each * count, state + 4 * count, update + (4 + each) * count
        buckets = each * (sharding.bucket or width**2) if stage >= 2 else 0
    optimizer = 0 if sharding.offloads_optimizer else 1 / gpus if stage >= 1 else 1
    splits_weights = stage == 3 or (is_fsdp and stage == 2)
    weights = 1 if not splits_weights else 0 if sharding.offloads_weights else 1 / gpus
    scales = _SCALES[plan.quantization.double_quant] if plan.quantization.bits.value == 4 else 0
    return Held(
        frozen=whole["frozen"] * (weights + scales * (1 - weights)),
        trained=trained * weights,
        optimizer=state * optimizer,
        gradients=trained * (optimizer if stage >= 2 else 1),
        update=update * optimizer,
        reference=reference * weights,
        buckets=buckets,
        gathered=_gathered(plan, sharding, trace) if stage >= 2 else (0, 0, 0),
    )


def _gathered(plan: RunPlan, sharding: Sharding, trace: Trace) -> tuple[float, float, float]:
    layer, embedding, head = map(bytes_of, (trace["layer"], trace["embedding"], trace["head"]))
    root, whole = embedding + head, bytes_of(trace["model"])
    # A layer's whole gradient, and the buffer from which it is reduced.
    gradient = 2 * trace["layer"]["trained"]
    if sharding.library.value == "deepspeed":
        live = min(2 * _LIVE_PARAMETERS, whole) if sharding.stage == 3 else 0
        return 0, live + gradient, live
    if sharding.stage == 2:  # each layer stays from the forward pass to the backward
        return 0, whole + gradient, whole
    if sharding.is_flat:
        # In published runs with reentrant checkpointing, it fetches no layer ahead.
        is_blind = plan.is_reentrant and plan.gradient_checkpointing.value
        return 0, root + (1 if is_blind else 2) * layer + gradient, root + layer
    # FSDP2 receives each in a buffer of its own. Ours lets an untied embedding go after use.
    stays = head if plan.is_lean and head else root
    return 2 * (root if head else root + layer), stays + 3 * layer + gradient, stays + 2 * layer
