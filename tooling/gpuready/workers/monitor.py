"""Sample every GPU and listen for Xid errors, until no one reads. In the tool's own interpreter."""

from __future__ import annotations

import ctypes
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pynvml

from gpuready.workers.messages.monitor import MONITOR, GpuSample, MonitorRequest, Sample
from gpuready.workers.nvml_device import Device


@MONITOR.handler
def handle(request: MonitorRequest) -> Iterator[Sample]:
    if sys.platform != "win32":  # a run can outlive its terminal, and a Ctrl-C
        for number in (signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
    pynvml.nvmlInit()
    devices = [Device(index) for index in range(pynvml.nvmlDeviceGetCount())]
    # A GPU that is lost later no longer says who it is.
    names = [(device.get("UUID"), device.get("Name") or "GPU") for device in devices]
    listener = _XidListener(devices)
    while True:
        gpus = [
            _sample(device, uuid, name, listener.take(device))
            for device, (uuid, name) in zip(devices, names, strict=True)
        ]
        yield {"time": time.time(), "gpus": gpus}
        listener.listen(request["interval"])


def _sample(device: Device, uuid: str | None, name: str, xids: list[int] | None) -> GpuSample:
    total, used = device.memory()
    rates = device.get("UtilizationRates")
    return {
        "index": device.index,
        "uuid": uuid,
        "name": name,
        "utilization": rates.gpu if rates else None,
        "memory_used": used,
        "memory_total": total,
        "temperature": device.get_either(
            "TemperatureV", "Temperature", pynvml.NVML_TEMPERATURE_GPU
        ),
        "power": device.watts("PowerUsage"),
        "power_limit": device.watts("EnforcedPowerLimit"),
        "clock": device.get("ClockInfo", pynvml.NVML_CLOCK_SM),
        "clock_reasons": device.clock_reasons(),
        "lanes": device.get("CurrPcieLinkWidth") or None,
        "generation": device.get("CurrPcieLinkGeneration") or None,
        "replays": device.get("PcieReplayCounter"),
        "xids": xids,
        "lost": device.lost,
    }


class _XidListener:
    """NVML tells only of errors after we register. Older ones are in the kernel's log."""

    def __init__(self, devices: list[Device]):
        self._events = None
        self._registered: set[int | None] = set()
        self._heard: defaultdict[int | None, list[int]] = defaultdict(list)
        for handle in (device.handle for device in devices if device.handle is not None):
            try:
                self._events = self._events or pynvml.nvmlEventSetCreate()
                xid = pynvml.nvmlEventTypeXidCriticalError
                pynvml.nvmlDeviceRegisterEvents(handle, xid, self._events)
            except pynvml.NVMLError:
                continue
            self._registered.add(_address(handle))

    def listen(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while self._registered and (left := end - time.monotonic()) > 0:
            try:
                event = pynvml.nvmlEventSetWait(self._events, int(left * 1000))
            except pynvml.NVMLError:  # the time is up, or a GPU is lost, which a sample will show
                break
            heard = self._heard[_address(event.device)]
            if event.eventData not in heard:  # one fault can raise thousands
                heard.append(event.eventData)
        time.sleep(max(end - time.monotonic(), 0))

    def take(self, device: Device) -> list[int] | None:
        address = _address(device.handle)
        return self._heard.pop(address, []) if address in self._registered else None


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
