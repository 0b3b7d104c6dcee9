"""The pace of a card that is not here, from its published speeds."""

from __future__ import annotations

from gpuready.catalog.cards import CARDS, model_of
from gpuready.catalog.speeds import FLOAT32_TFLOPS, SoundCard, sound_card
from gpuready.machine.gpu import Gpu
from gpuready.plan.estimate.pace import Pace
from gpuready.plan.estimate.work import Unknown, Work
from gpuready.plan.run_plan import RunPlan

# These four are fitted to the A100 runs in the README of QwenLM/Qwen.
_SHARE_OF_BEST_MATMUL = 0.8
_BYTES_A_CHANNEL = 470  # that norms, activations and adapters move, for a token, layer and pass
_BYTES_A_QUANTIZED_WEIGHT = 16  # as if moved, to unpack it for a pass
_LAUNCH_SECONDS = 0.0017  # for a layer and pass, which is what a small batch waits for

# These two are fitted to pairs of like runs in the benchmarks of fms-acceleration.
_WITHOUT_ADAPTER, _WITH_FLOAT32_STATES = 0.6, 1.7
_BYTES_A_SCORE = 36  # eager attention scales, masks, casts and normalizes each in a kernel apiece
_BYTES_AN_UPDATE = 40  # Adam reads and writes a weight, its gradient and two moments
_SHARE_OF_PEAK = 0.7  # where nobody has published a measurement
_SPREAD = (0.75, 1.5)
_WIDE_SPREAD = (0.5, 2.0)  # for what no published run has been compared with
# Of that traffic, what Unsloth's fused kernels leave. LLaMA-Factory's wiki has it 1.1 to 1.4 times
# as fast as flash attention alone.
_LEFT_BY_UNSLOTH = 0.4
# For a layer and a generated token: transformers launches each kernel, and vLLM replays a graph.
_DECODING_SECONDS = {False: 0.0009, True: 0.0001}
# The form in which a card is usually rented, where --for-gpu's name leaves it open.
_DRIVERS_NAMES = {
    "V100": "V100-SXM2-16GB",
    "V100 PCIe": "V100-PCIE-16GB",
    "A100 40GB": "A100-SXM4-40GB",
    "A100": "A100-SXM4-80GB",
    "A100 PCIe 40GB": "A100-PCIE-40GB",
    "A100 PCIe": "A100 80GB PCIe",
    "H100": "H100 80GB HBM3",
    "GH200": "GH200 96GB",
    "RTX 6000 Ada": "RTX 6000 Ada Generation",
    "RTX PRO 6000": "RTX PRO 6000 Blackwell Workstation Edition",
}


def speeds_of(card: Gpu) -> SoundCard | None:
    """None too for a card with less memory than its namesake: a laptop's, or a MIG slice."""
    if card.uuid:  # it is in this machine
        return sound_card(card)
    name = model_of(card)
    if (card.total or 0) < min((c.total or 0 for c in CARDS if model_of(c) == name), default=0):
        return None
    return sound_card(Gpu(0, _DRIVERS_NAMES.get(card.name) or _DRIVERS_NAMES.get(name, name)))


def published_pace(work: Work, gpu: Gpu) -> Pace:
    plan, size, batch = work.plan, work.size, work.batch
    if (card := speeds_of(gpu)) is None:
        raise Unknown(f"we know of no published speeds for the {gpu.name}")
    tflops, bandwidth = card.tflops or _SHARE_OF_PEAK * card.peak, card.bandwidth * 1e9
    origin = card.source or f"{_SHARE_OF_PEAK:.0%} of its rating"
    if is_float32 := _multiplies_in_float32(plan, gpu):
        tflops = (
            _SHARE_OF_PEAK * FLOAT32_TFLOPS[card.name.removesuffix(" 40GB").removesuffix(" 80GB")]
        )
        origin = f"{_SHARE_OF_PEAK:.0%} of its rating in float32"
    flops = batch.tokens * work.layer_flops(batch.context) + batch.head_tokens * work.head_flops
    moved = _bytes_moved(work) * batch.tokens * size.layers * work.passes
    fused = _LEFT_BY_UNSLOTH if plan.uses_unsloth else 1
    busy = flops / (_SHARE_OF_BEST_MATMUL * tflops * 1e12) + fused * moved / bandwidth
    unpacked = _BYTES_A_QUANTIZED_WEIGHT * size.parameters if plan.quantization.bits.value else 0
    launching = _LAUNCH_SECONDS * size.layers * work.passes
    updated = work.trained / (plan.hardware.world_size if plan.sharding else 1)
    is_doubtful = is_float32 or plan.generation or plan.uses_unsloth
    return Pace(
        batch_seconds=max(busy, launching) + fused * unpacked * work.passes / bandwidth,
        update_seconds=_BYTES_AN_UPDATE * updated / bandwidth + _generating(work, bandwidth),
        spread=_WIDE_SPREAD if is_doubtful else _SPREAD,
        basis="published speeds",
        source=f"the {card.name}'s published {tflops:.0f} TFLOP/s ({origin}) and"
        f" {card.bandwidth:,} GB/s",
        card=card,
    )


def _bytes_moved(work: Work) -> float:
    """For a token, layer and pass."""
    plan, size = work.plan, work.size
    moved = _BYTES_A_CHANNEL * size.width * (1 if plan.lora else _WITHOUT_ADAPTER)
    is_upcast = plan.upcasts in ("all", "norms") or (plan.trains_in_float32 and not plan.lora)
    if plan.weights_dtype == "float32" or (is_upcast and not plan.sharding):
        moved *= _WITH_FLOAT32_STATES
    if plan.attention.value == "eager":
        moved += _BYTES_A_SCORE * size.heads * work.batch.context
    return moved


def _multiplies_in_float32(plan: RunPlan, gpu: Gpu) -> bool:
    """Before Ampere, bf16 is emulated at that speed."""
    dtype = plan.precision.value
    if dtype == "float32" and plan.quantization.bits.value:
        dtype = plan.quantization.compute_dtype.value
    elif dtype == "float32" and plan.weights_dtype in ("bfloat16", "float16"):
        dtype = plan.weights_dtype
    return dtype == "float32" or (dtype == "bfloat16" and (gpu.capability or (8, 0)) < (8, 0))


def _generating(work: Work, bandwidth: float) -> float:
    """For a step whose longest completion reaches the limit. Each token reads every weight."""
    if (generation := work.plan.generation) is None:
        return 0
    size, rows = work.size, work.plan.batch_size.value * work.plan.gradient_accumulation_steps.value
    reading = 2 * (size.parameters + size.head) / bandwidth
    each = max(reading, _DECODING_SECONDS[bool(generation.vllm)] * size.layers)
    return generation.max_new_tokens.value * each * rows / (generation.rows or rows)
