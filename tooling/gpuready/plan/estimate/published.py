"""The pace of a card that is not here, from its published speeds."""

from __future__ import annotations

from gpuready.catalog.speeds import SoundCard, sound_card
from gpuready.machine.gpu import Gpu
from gpuready.plan.estimate.pace import Pace
from gpuready.plan.estimate.work import Unknown, Work

# These four are fitted to the A100 runs in the README of QwenLM/Qwen.
_SHARE_OF_BEST_MATMUL = 0.8
_BYTES_A_CHANNEL = 470  # that norms, activations and adapters move, for a token, layer and pass
_BYTES_A_QUANTIZED_WEIGHT = 16  # as if moved, to unpack it for a pass
_LAUNCH_SECONDS = 0.0017  # for a layer and pass, which is what a small batch waits for

_BYTES_AN_UPDATE = 40  # Adam reads and writes a weight, its gradient and two moments
_SHARE_OF_PEAK = 0.7  # where nobody has published a measurement
_SPREAD = (0.5, 1.8)
# The form in which a card is usually rented, where --for-gpu's name leaves it open.
_USUAL_FORMS = {
    "V100": "V100-SXM2-16GB",
    "A100 40GB": "A100-SXM4-40GB",
    "A100": "A100-SXM4-80GB",
    "H100": "H100 80GB HBM3",
    "GH200": "GH200 96GB",
    "RTX 6000 Ada": "RTX 6000 Ada Generation",
    "RTX PRO 6000": "RTX PRO 6000 Blackwell Workstation Edition",
}


def speeds_of(card: Gpu) -> SoundCard | None:
    """For one of the catalog's, whose name ends in its memory."""
    name = card.name.rpartition(" ")[0]
    return sound_card(Gpu(0, _USUAL_FORMS.get(card.name) or _USUAL_FORMS.get(name, name)))


def published_pace(work: Work, gpu: Gpu) -> Pace:
    plan, size, batch = work.plan, work.size, work.batch
    if (card := speeds_of(gpu)) is None:
        raise Unknown(f"we know of no published speeds for the {gpu.name}")
    if plan.precision.value == "float32":
        raise Unknown("the published speeds are for half precision, and the run is in float32")
    tflops, bandwidth = card.tflops or _SHARE_OF_PEAK * card.peak, card.bandwidth * 1e9
    flops = batch.tokens * work.layer_flops(batch.context) + batch.head_tokens * work.head_flops
    moved = _BYTES_A_CHANNEL * batch.tokens * size.width * size.layers * work.passes
    busy = flops / (_SHARE_OF_BEST_MATMUL * tflops * 1e12) + moved / bandwidth
    unpacked = _BYTES_A_QUANTIZED_WEIGHT * size.parameters if plan.quantization.bits.value else 0
    launching = _LAUNCH_SECONDS * size.layers * work.passes
    updated = 0 if plan.lora else size.parameters + size.head
    updated /= plan.hardware.world_size if plan.sharding else 1
    origin = card.source or f"{_SHARE_OF_PEAK:.0%} of its rating"
    return Pace(
        batch_seconds=max(busy, launching) + unpacked * work.passes / bandwidth,
        update_seconds=_BYTES_AN_UPDATE * updated / bandwidth,
        spread=_SPREAD,
        basis="published speeds",
        source=f"the {card.name}'s published {tflops:.0f} TFLOP/s ({origin}) and"
        f" {card.bandwidth:,} GB/s",
        card=card,
    )
