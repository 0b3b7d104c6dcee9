"""What the NVIDIA driver says, asked in other processes because it can crash or hang."""

from __future__ import annotations

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from gpuready.base.errors import UserError
from gpuready.base.system import available_memory, is_linux
from gpuready.machine.gpu import Answer, Gpu, Pair, pair
from gpuready.machine.host import count_device_files
from gpuready.workers import client
from gpuready.workers.messages.driver import LIBCUDA, NVML, DriverReading, GpuReading
from gpuready.workers.protocol import Worker

TIMEOUT_VARIABLE = "GPUREADY_DRIVER_TIMEOUT"
# Without persistence mode, the driver wakes the GPUs one after another, for seconds each.
_SECONDS_FOR_ONE, _SECONDS_FOR_EACH_MORE = 25, 10


@dataclass(frozen=True)
class Driver:
    nvml: Answer  # every GPU of the machine, with its state
    cuda: Answer  # those that a CUDA program is offered
    mask: str | None = None  # CUDA_VISIBLE_DEVICES

    @property
    def version(self) -> str | None:
        return self.nvml.version

    @property
    def cuda_version(self) -> Pair | None:
        """What the libcuda in use runs. Forward compatibility can raise it above the driver's."""
        return pair(self.cuda.version) if self.cuda.version else None

    @property
    def visible(self) -> tuple[Gpu, ...]:
        """The GPUs that CUDA offers, in its order, with NVML's numbering and state."""
        by_uuid = {gpu.uuid: gpu for gpu in self.nvml.gpus}
        return tuple(_combine(gpu, by_uuid.get(gpu.uuid)) for gpu in self.cuda.gpus)


def timeout() -> float:
    if not (text := os.environ.get(TIMEOUT_VARIABLE)):
        return _SECONDS_FOR_ONE + _SECONDS_FOR_EACH_MORE * max(count_device_files() - 1, 0)
    if not text.replace(".", "", 1).isdecimal():
        raise UserError(f"{TIMEOUT_VARIABLE} is {text!r}", "set it to a number of seconds")
    return float(text)


def read_driver() -> Driver:
    if not is_linux():
        return Driver(Answer("NVML", "absent"), Answer("libcuda", "absent"))
    limit = timeout()
    with ThreadPoolExecutor(1) as pool:
        cuda = pool.submit(_ask, "libcuda", LIBCUDA, limit)
        nvml = _ask("NVML", NVML, limit)
        # nvidia-smi is built on NVML, so after a hang it would only hang too.
        if nvml.state in ("absent", "crashed"):
            from gpuready.machine import smi

            fallback = smi.ask(limit)
            nvml = nvml if fallback.state == "absent" else fallback
        return Driver(nvml, cuda.result(), os.environ.get("CUDA_VISIBLE_DEVICES"))


def _combine(offered: Gpu, managed: Gpu | None) -> Gpu:
    if managed is None:
        return offered
    if managed.mig:  # NVML describes the whole card, and CUDA our slice of it
        managed = replace(managed, name=offered.name, total=None, used=None, reserved=0, pids=())
    return replace(
        managed,
        capability=offered.capability,
        integrated=offered.integrated,
        total=managed.total or offered.total,
        used=offered.used if managed.used is None else managed.used,
    )


def _ask(source: str, worker: Worker[None, DriverReading], limit: float) -> Answer:
    reply = client.call(sys.executable, worker, None, timeout=limit)
    if reply.problem:
        return Answer(source, "hung" if reply.finished.timed_out else "crashed")
    message = reply.result()
    if message.get("absent"):
        return Answer(source, "absent")
    error = message.get("error", 0)
    gpus = tuple(map(_gpu, message.get("gpus", ())))
    return Answer(
        source, "error" if error else "ok", error, message.get("version"), gpus, message.get("path")
    )


def _gpu(fields: GpuReading) -> Gpu:
    frozen: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
    gpu = Gpu(**frozen)
    # NVML does not count memory that is shared with the host, as on DGX Spark.
    if gpu.integrated and gpu.total and (available := available_memory()) is not None:
        return replace(gpu, used=max(gpu.total - available, 0))
    return gpu
