"""Is each GPU as fast as a sound card of its model, and as its siblings?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpuready.catalog.speeds import sound_card
from gpuready.checks.gpu_check.measure import Device
from gpuready.findings import Finding, failed, passed, skipped, warned

# Shares of the published figure. That is the best of many shapes, and we try two. Under sustained
# load, a sound card with a low power cap (L4, RTX 6000 Ada) falls far below its bursts.
_BURST_FLOOR, _SUSTAINED_FLOOR = 0.65, 0.45
# Of the fastest sibling. Sound RTX 4090s have been published 10% apart.
_BEHIND, _FAR_BEHIND = 0.85, 0.65
_REMEDY = "ask for another machine"


def against_a_sound_card(device: Device) -> Iterator[Finding]:
    assert device.gpu is not None
    card, figures = sound_card(device.gpu), device.figures
    if card is None:
        yield skipped(f"we have no figures for a sound {device.gpu.name}")
        return
    if not {"tflops", "bandwidth"} <= figures.keys():
        yield skipped("the timed steps did not finish")
        return
    floor, source = card.bandwidth_floor
    slow = figures["bandwidth"] < floor
    detail = (
        f"{figures['bandwidth']:.0f} GB/s of a rated {card.bandwidth}, where a sound {card.name}"
        f" does {floor:.0f} or more ({source})"
    )
    if card.tflops:
        burst, sustained = figures["tflops"], figures["tflops_sustained"]
        slow |= burst < _BURST_FLOOR * card.tflops or sustained < _SUSTAINED_FLOOR * card.tflops
        detail = (
            f"{burst:.0f} TFLOP/s in bursts and {sustained:.0f} sustained, against bursts of"
            f" {card.tflops:g} on a sound card ({card.source}); {detail}"
        )
    yield _slow(device, detail) if slow else passed(detail)
    if not card.tflops:
        yield skipped(f"we have no matmul speed for a sound {card.name}")


def _slow(device: Device, detail: str) -> Finding:
    if device.shared:
        return failed(
            "gpu.busy",
            f"{device.label} is slow, but something else was using it: {detail}",
            "stop what `nvidia-smi` shows to be using it; if that is not yours, " + _REMEDY,
        )
    return failed("gpu.slow", f"{device.label} is slow: {detail}", _REMEDY)


def siblings(devices: Sequence[Device], known_slow: Sequence[Device]) -> Iterator[Finding]:
    """Training on several GPUs goes at the pace of the slowest."""
    models: dict[str, list[Device]] = {}
    for device in devices:
        if device.gpu and not device.shared and {"tflops", "bandwidth"} <= device.figures.keys():
            models.setdefault(device.gpu.name, []).append(device)
    for name, group in models.items():
        if len(group) < 2:
            continue
        lags = [(device, *_lag(device, group)) for device in group]
        behind = [lag for lag in lags if lag[1] < _BEHIND]
        if not behind:
            least = min(share for _, share, _ in lags)
            yield passed(f"the slowest {name} has {least:.0%} of the fastest one's speed")
        for device, share, what in behind:
            if device not in known_slow:
                detail = f"{device.label} has {share:.0%} of the {what} of the fastest of its kind"
                yield (failed if share < _FAR_BEHIND else warned)("gpu.slow", detail, _REMEDY)


def _lag(device: Device, group: Sequence[Device]) -> tuple[float, str]:
    return min(
        (device.figures[figure] / max(other.figures[figure] for other in group), what)
        for figure, what in (("tflops_sustained", "matmul speed"), ("bandwidth", "bandwidth"))
    )
