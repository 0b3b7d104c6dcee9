"""Ask NVML about every GPU on the machine. Runs in the tool's own interpreter."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from gpuready.workers.messages.driver import NVML, DriverReading, GpuReading

_HARDWARE_SLOWDOWN = 0x8 | 0x40 | 0x80  # general, thermal and power brake


@NVML.handler
def handle(_: None) -> Iterator[DriverReading]:
    yield _read()


def _read() -> DriverReading:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        unusable = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        return {"absent": True} if error.value in unusable else {"error": error.value}
    return {
        "version": _ask(pynvml.nvmlSystemGetDriverVersion),
        "gpus": [_describe(index) for index in range(count)],
    }


def _ask(function: Callable[..., Any], *arguments: object) -> Any:
    """Old drivers and consumer cards lack many calls, and that is no fault."""
    try:
        return function(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):
        return None


def _describe(index: int) -> GpuReading:
    try:
        device = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        denied = error.value == pynvml.NVML_ERROR_NO_PERMISSION  # another job's, under a scheduler
        return {"index": index, "name": "GPU", "lost": not denied}
    # The first version of this call counts the driver's own reserve as used.
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, device, pynvml.nvmlMemory_v2) or _ask(
        pynvml.nvmlDeviceGetMemoryInfo, device
    )
    processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, device) or []
    mig = _ask(pynvml.nvmlDeviceGetMigMode, device)
    slowdown = _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, device) or 0
    return {
        "index": index,
        "name": _ask(pynvml.nvmlDeviceGetName, device) or "GPU",
        "uuid": _ask(pynvml.nvmlDeviceGetUUID, device),
        "capability": _ask(pynvml.nvmlDeviceGetCudaComputeCapability, device),
        "total": memory.total if memory else None,
        "used": memory.used if memory else None,
        "compute_mode": _ask(pynvml.nvmlDeviceGetComputeMode, device) or 0,
        "pids": [process.pid for process in processes],
        "mig": bool(mig and mig[0]),
        "memory_fault": _memory_fault(device),
        "slowed": bool(slowdown & _HARDWARE_SLOWDOWN),
    }


def _memory_fault(device: object) -> str | None:
    uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    if errors := _ask(pynvml.nvmlDeviceGetTotalEccErrors, device, *uncorrected):
        return f"{errors} uncorrected memory errors since the driver started"
    _, _, pending, failure = _ask(pynvml.nvmlDeviceGetRemappedRows, device) or (0, 0, 0, 0)
    if failure:
        return "bad memory rows that could not be remapped"
    return "bad memory rows that wait for a reset" if pending else None
