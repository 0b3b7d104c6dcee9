"""Asking the NVIDIA driver."""

from __future__ import annotations

from typing import TypedDict

from gpuready.workers.protocol import Worker


class GpuReading(TypedDict, total=False):
    """Whichever fields of `machine.gpu.Gpu` the source knows."""

    index: int
    name: str
    uuid: str | None
    capability: list[int] | None
    total: int | None
    used: int | None
    reserved: int
    compute_mode: int
    pids: list[int]
    mig: bool
    lost: bool
    integrated: bool
    recovery_action: int | None
    uncorrected_errors: int | None
    remap_pending: bool
    remap_failed: bool
    clock_reasons: int | None
    power_limit: float | None
    default_power_limit: float | None
    slot_lanes: int | None
    slot_generation: int | None


class DriverReading(TypedDict, total=False):
    absent: bool
    error: int
    version: str | None
    path: str | None
    gpus: list[GpuReading]


NVML: Worker[None, DriverReading] = Worker("nvml")
LIBCUDA: Worker[None, DriverReading] = Worker("libcuda")
