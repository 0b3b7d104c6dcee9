"""Start CUDA as torch would, and list the GPUs that it offers. Makes no context on any of them."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator
from pathlib import Path

from gpuready.workers.messages.driver import LIBCUDA, DriverReading, GpuReading

_INTEGRATED, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 18, 75, 76  # CUdevice_attribute


@LIBCUDA.handler
def handle(_: None) -> Iterator[DriverReading]:
    yield _read()


def _read() -> DriverReading:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {"absent": True}
    version, count = ctypes.c_int(), ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    error = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    return {
        "error": error,
        "version": f"{version.value // 1000}.{version.value % 1000 // 10}"
        if version.value
        else None,
        "path": _loaded_from(),
        "gpus": [] if error else [_describe(cuda, index) for index in range(count.value)],
    }


def _loaded_from() -> str | None:
    maps = Path("/proc/self/maps")
    lines = maps.read_text(encoding="utf-8", errors="replace").splitlines() if maps.exists() else []
    return next((line.split(maxsplit=5)[5] for line in lines if "/libcuda.so" in line), None)


def _describe(cuda: ctypes.CDLL, index: int) -> GpuReading:
    device, total = ctypes.c_int(), ctypes.c_size_t()
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    if hasattr(cuda, "cuDeviceGetUuid"):
        cuda.cuDeviceGetUuid(identity, device)  # of the whole card, even for a MIG instance

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        cuda.cuDeviceGetAttribute(ctypes.byref(value), number, device)
        return value.value

    return {
        "index": index,
        "name": name.value.decode(errors="replace"),
        "uuid": "-".join(
            ["GPU", *(part.hex() for part in struct.unpack("4s2s2s2s6s", identity.raw))]
        ),
        "capability": [attribute(_CAPABILITY_MAJOR), attribute(_CAPABILITY_MINOR)],
        "integrated": attribute(_INTEGRATED) == 1,
        "total": total.value,
    }
