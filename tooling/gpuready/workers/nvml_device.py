"""One GPU's NVML calls, any of which a driver, a card or the binding may lack."""

from __future__ import annotations

from typing import Any

import pynvml

_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
# The member of a field's union that holds its value, by nvmlValueType_t.
_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


class Device:
    def __init__(self, index: int):
        self.index, self.handle, self.lost = index, None, False
        try:
            self.handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError as error:
            # Under a scheduler, another job's GPUs are listed but closed to us.
            self.lost = error.value != pynvml.NVML_ERROR_NO_PERMISSION

    def get(self, name: str, *arguments: object) -> Any:
        """What `nvmlDeviceGet<name>` says, or None. By name, since bindings drop old calls."""
        function = getattr(pynvml, f"nvmlDeviceGet{name}", None)
        if function is None or self.handle is None:
            return None
        try:
            return function(self.handle, *arguments)
        except pynvml.NVMLError as error:
            self.lost |= error.value in _LOST
        except pynvml.NVMLLibraryMismatchError:
            pass
        return None

    def get_either(self, name: str, older_name: str, *arguments: object) -> Any:
        value = self.get(name, *arguments)
        return self.get(older_name, *arguments) if value is None else value

    def field(self, number: int) -> int | None:
        (field,) = self.get("FieldValues", [number]) or (None,)
        if field is None or field.nvmlReturn or field.valueType >= len(_MEMBERS):
            return None
        return int(getattr(field.value, _MEMBERS[field.valueType]))

    def watts(self, name: str) -> float | None:
        milliwatts = self.get(name)
        return milliwatts / 1000 if milliwatts else None

    def memory(self) -> tuple[int, int] | tuple[None, None]:
        """Total and used. The first version of the call counts the driver's reserve as used."""
        memory = self.get("MemoryInfo", pynvml.nvmlMemory_v2) or self.get("MemoryInfo")
        return (memory.total, memory.used) if memory else (None, None)

    def reserved(self) -> int:
        """From what is free, since NVIDIA's pages disagree on whether `used` includes it."""
        memory = self.get("MemoryInfo", pynvml.nvmlMemory_v2)
        return max(memory.total - memory.used - memory.free, 0) if memory else 0

    def clock_reasons(self) -> int | None:
        mask: int | None = self.get_either(
            "CurrentClocksEventReasons", "CurrentClocksThrottleReasons"
        )
        return mask
