"""Is each GPU as fast as a sound card of its model, and as its siblings?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpuready.catalog.speeds import sound_card
from gpuready.checks.gpu_check.measure import Device
from gpuready.findings import Finding, failed, passed, skipped, warned

# Of the slowest published card. Its figure is the best of many shapes, and we try three. Under
# sustained load, a sound card with a low power cap (L4, RTX 6000 Ada) falls far below its bursts.
_BURST_FLOOR, _SUSTAINED_FLOOR = 0.65, 0.45
_DOUBTFUL_BURST = 0.5  # of the fastest published card; a sound T4 has 56% of it, and an L4 60%
# Of the rated bandwidth, where DCGM has no floor. Its floors are 46% to 67%, but for the A10's.
_BANDWIDTH_FLOOR, _DOUBTFUL_BANDWIDTH = 0.45, 0.6
# Of the fastest sibling. Sound RTX 4090s have been published 10% apart.
_BEHIND, _FAR_BEHIND = 0.85, 0.65
_REMEDY = "ask for another machine"
_COMPARE = "few such cards have been timed, so compare it with another; if it trails, " + _REMEDY


def against_a_sound_card(device: Device) -> Iterator[Finding]:
    assert device.gpu is not None
    card, figures = sound_card(device.gpu), device.figures
    if card is None:
        yield skipped(f"we have no figures for a sound {device.gpu.name}")
        return
    if not {"tflops", "bandwidth"} <= figures.keys():
        yield skipped("the timed steps did not finish")
        return
    bandwidth, floor = figures["bandwidth"], card.dcgm_floor or _DOUBTFUL_BANDWIDTH * card.bandwidth
    is_slow = bandwidth < (card.dcgm_floor or _BANDWIDTH_FLOOR * card.bandwidth)
    is_doubtful = bandwidth < floor
    source = "NVIDIA DCGM's floor" if card.dcgm_floor else f"{_DOUBTFUL_BANDWIDTH:.0%} of that"
    detail = (
        f"{bandwidth:.0f} GB/s of a rated {card.bandwidth}, where a sound {card.name}"
        f" does {floor:.0f} or more ({source})"
    )
    if card.published:
        burst, sustained = figures["tflops"], figures["tflops_sustained"]
        least, most = card.published[0], card.published[-1]
        is_behind = burst < _BURST_FLOOR * least or sustained < _SUSTAINED_FLOOR * least
        is_slow |= is_behind and card.is_confirmed
        is_doubtful |= is_behind or burst < _DOUBTFUL_BURST * most
        others = f", and from {least:g} to {most:g} in all" if least < most else ""
        detail = (
            f"{burst:.0f} TFLOP/s in bursts and {sustained:.0f} sustained, against"
            f" {card.tflops:g} on a sound card ({card.source}){others}; {detail}"
        )
    yield _slow(device, detail, is_slow) if is_slow or is_doubtful else passed(detail)
    if not card.published:
        yield skipped(f"we have no matmul speed for a sound {card.name}")


def _slow(device: Device, detail: str, is_sure: bool) -> Finding:
    if device.shared:
        return (failed if is_sure else warned)(
            "gpu.busy",
            f"{device.label} is slow, but something else was using it: {detail}",
            "stop what `nvidia-smi` shows to be using it; if that is not yours, " + _REMEDY,
        )
    if is_sure:
        return failed("gpu.slow", f"{device.label} is slow: {detail}", _REMEDY)
    return warned("gpu.slow", f"{device.label} may be slow: {detail}", _COMPARE)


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
