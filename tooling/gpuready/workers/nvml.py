"""Ask NVML about every GPU on the machine. Runs in the tool's own interpreter."""

from __future__ import annotations

from collections.abc import Iterator

import pynvml

from gpuready.workers.messages.driver import NVML, DriverReading, GpuReading
from gpuready.workers.nvml_device import Device

_RECOVERY_ACTION = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older bindings do not name


@NVML.handler
def handle(_: None) -> Iterator[DriverReading]:
    yield _read()


def _read() -> DriverReading:
    try:
        pynvml.nvmlInit()
        count, version = pynvml.nvmlDeviceGetCount(), pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:
        unusable = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        return {"absent": True} if error.value in unusable else {"error": error.value}
    return {"version": version, "gpus": [_describe(Device(index)) for index in range(count)]}


def _describe(device: Device) -> GpuReading:
    total, used = device.memory()
    mig = device.get("MigMode")
    uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    _, _, remap_pending, remap_failed = device.get("RemappedRows") or (0, 0, 0, 0)
    return {
        "index": device.index,
        "name": device.get("Name") or "GPU",
        "uuid": device.get("UUID"),
        "capability": device.get("CudaComputeCapability"),
        "total": total,
        "used": used,
        "reserved": device.reserved(),
        "compute_mode": device.get("ComputeMode") or 0,
        "pids": [process.pid for process in device.get("ComputeRunningProcesses") or []],
        "mig": bool(mig and mig[0]),
        "recovery_action": device.field(_RECOVERY_ACTION),
        "uncorrected_errors": device.get("TotalEccErrors", *uncorrected),
        # Cards before Ampere retire pages where later ones remap rows.
        "remap_pending": bool(remap_pending or device.get("RetiredPagesPendingStatus")),
        "remap_failed": bool(remap_failed),
        "clock_reasons": device.clock_reasons(),
        "power_limit": device.watts("EnforcedPowerLimit"),
        "default_power_limit": device.watts("PowerManagementDefaultLimit"),
        "slot_lanes": device.get("MaxPcieLinkWidth") or None,
        "slot_generation": device.get("MaxPcieLinkGeneration") or None,
        "lost": device.lost,  # last, since any call above may be the one to find out
    }
