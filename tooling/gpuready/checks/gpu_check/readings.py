"""What the driver showed while a GPU worked: heat, slowdowns and Xid errors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from statistics import median_low

from gpuready.checks.gpu_check.measure import Device
from gpuready.checks.health import REBOOT
from gpuready.findings import Finding, failed, passed, skipped, warned
from gpuready.findings.xid import look_up
from gpuready.machine.gpu import HARDWARE_SLOWDOWNS, SOFTWARE_HEAT, slowdowns

_PERSISTENT = 0.25  # of the samples
_SLOWDOWNS_A_MINUTE = 0.6  # gpud's limit
_COOLING = "ask the provider to look at its cooling and power supply, or for another machine"


def summarize(device: Device) -> dict[str, float]:
    """Under load: the most of heat and power, and the usual clock."""
    samples = device.under_load
    series: dict[str, list[float | None]] = {
        "temperature": [s["temperature"] for s in samples],
        "power": [s["power"] for s in samples],
        "clock": [s["clock"] for s in samples],
    }
    known = {name: [v for v in values if v is not None] for name, values in series.items()}
    return {
        name: median_low(values) if name == "clock" else max(values)
        for name, values in known.items()
        if values
    }


def heat(device: Device) -> Finding:
    """The power cap is left out: a matmul is meant to reach it."""
    masks = [s["clock_reasons"] for s in device.under_load if s["clock_reasons"] is not None]
    forms = {"temperature": "up to {:.0f} °C", "power": "up to {:.0f} W", "clock": "{:.0f} MHz"}
    readings = [forms[name].format(value) for name, value in summarize(device).items()]
    if len(masks) < 2:
        return skipped("; ".join(["the driver gave no slowdown readings under load", *readings]))
    hard = sum(bool(mask & HARDWARE_SLOWDOWNS) for mask in masks)
    soft = sum(bool(mask & SOFTWARE_HEAT) for mask in masks)
    minutes = (device.figures["load_ended"] - device.figures["load_began"]) / 60
    persistent = max(_PERSISTENT * len(masks), 2)
    if hard < max(_SLOWDOWNS_A_MINUTE * minutes, 2) and soft < persistent:
        return passed(", ".join(["no lasting slowdown", *readings]))
    causes = Counter(cause for mask in masks for cause in slowdowns(mask))
    seen = ", ".join(f"{cause} in {count}" for cause, count in causes.most_common())
    detail = "; ".join([f"{device.label} showed {seen} of {len(masks)} samples", *readings])
    # A hardware slowdown at least halves the clock.
    return (failed if hard >= persistent else warned)("gpu.throttled", detail, _COOLING)


def xids(device: Device) -> Iterator[Finding]:
    heard = [sample["xids"] for _, sample in device.samples]
    errors = [look_up(n) for n in dict.fromkeys(n for numbers in heard for n in numbers or ())]
    # Others follow from a hardware error. 45 alone is what ending any program can raise.
    if hardware := [xid for xid in errors if xid.proves_a_fault]:
        detail = f"{device.label} raised {', '.join(map(str, hardware))}"
        yield failed("gpu.unhealthy", detail, hardware[0].remedy)
    elif any(sample["lost"] for _, sample in device.samples):
        yield failed("gpu.unhealthy", f"{device.label} stopped answering the driver", REBOOT)
    elif others := [xid for xid in errors if xid.kind != "follow-up"]:
        for xid in others:
            yield warned("gpu.unhealthy", f"{device.label} raised {xid}", xid.remedy)
    elif len(heard) < 2 or None in heard:
        yield skipped("the driver does not let us listen for Xid errors")
    else:
        yield passed("no new Xid errors")
