"""Watching the GPUs while they work."""

from __future__ import annotations

from typing import TypedDict

from gpuready.workers.protocol import Worker


class MonitorRequest(TypedDict):
    interval: float  # seconds


class GpuSample(TypedDict):
    """None is a reading that this card or driver does not give."""

    index: int  # NVML's, as in nvidia-smi
    uuid: str | None
    name: str
    lost: bool
    utilization: int | None  # percent
    memory_used: int | None  # bytes
    memory_total: int | None
    temperature: int | None  # degrees Celsius
    power: float | None  # watts
    power_limit: float | None
    clock: int | None  # MHz
    clock_reasons: int | None  # NVML's mask, which `machine.gpu.slowdowns` reads
    lanes: int | None  # of the PCIe link at this moment
    generation: int | None
    replays: int | None  # PCIe packets sent again since the driver started
    xids: list[int] | None  # since the last sample; None if we may not listen


class Sample(TypedDict):
    time: float  # as `time.time` gives it
    gpus: list[GpuSample]


MONITOR: Worker[MonitorRequest, Sample] = Worker("monitor")
