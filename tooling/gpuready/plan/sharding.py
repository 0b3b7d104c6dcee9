"""From the trace of one whole model to what each GPU holds."""

from __future__ import annotations

from gpuready.plan.memory import Estimate
from gpuready.plan.run_plan import RunPlan, Sharding
from gpuready.workers.messages.training import Step, Trace

# Of 4-bit weights' bytes, those of their scales, which every GPU keeps whole.
_SCALES = {True: 0.03, False: 0.11}


def on_each_gpu(plan: RunPlan, step: Step, trace: Trace) -> Estimate:
    parts, trained = dict(trace["parts"]), trace["trained"]
    width = 4 if step["weights"] == "float32" else 2
    if plan.has_reference and not plan.lora:  # with an adapter, turning it off gives the reference
        parts["reference"] = trained * (2 if plan.trains_in_float32 else width)
    if plan.sharding:
        return Estimate(_sharded(plan, plan.sharding, parts, trace, width))
    if not plan.lora:
        at_rest = trained * width
        # Gradients that the backward pass made, and the copy that an unfused Adam's step makes.
        at_step = at_rest * (2 if plan.optimizer.value == "adamw_torch" else 1)
        transient = parts["gradients"] + parts["activations"] + parts["logits"]
        parts["gradients"] += max(at_step - transient, 0)
        if plan.hardware.world_size > 1:
            parts["gradients"] += at_rest  # DDP's buckets
    return Estimate(parts)


def _sharded(
    plan: RunPlan, sharding: Sharding, parts: dict[str, int], trace: Trace, width: int
) -> dict[str, int]:
    gpus, trained = plan.hardware.world_size, trace["trained"]
    is_fsdp, stage = sharding.library.value == "fsdp", sharding.stage
    gradients = "adapter" if plan.lora else "gradients"
    if not plan.lora and width == 2:
        # Both update float32 weights. FSDP keeps only those; DeepSpeed has them beside the model.
        if "bit" not in plan.optimizer.value:
            parts["optimizer"] *= 2
        parts["weights" if is_fsdp else "optimizer"] += trained * (2 if is_fsdp else 4)
        parts[gradients] *= 2 if is_fsdp else 1
    shares = {
        "optimizer": 0 if sharding.offloads_optimizer else 1 / gpus if stage >= 1 else 1,
        gradients: 1 if stage < 2 else 0 if sharding.offloads_optimizer else 1 / gpus,
    }
    if stage == 3 or (is_fsdp and stage == 2):
        shares["weights"] = shares["reference"] = 0 if sharding.offloads_weights else 1 / gpus
        # FSDP's stage 2 keeps each unit from the forward pass to the backward.
        whole = trace["parts"]["weights"] * 2 // width
        parts["gathered"] = whole if stage == 2 else trace["gathered"]
        if plan.quantization.bits.value == 4:
            shares["weights"] += _SCALES[plan.quantization.double_quant] * (1 - 1 / gpus)
    if stage >= 2 and not plan.lora:
        parts["gathered"] = parts.get("gathered", 0) + 4 * trace["largest_unit"]  # its gradient
    return {name: int(amount * shares.get(name, 1)) for name, amount in parts.items()}
