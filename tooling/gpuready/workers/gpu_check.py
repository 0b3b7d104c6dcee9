"""The long test of one device, reported a step at a time."""

from __future__ import annotations

import importlib.util
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from gpuready.workers import gpu_links, gpu_load, numerics
from gpuready.workers.gpu_load import MIB, Measured
from gpuready.workers.messages.gpu_check import GPU_CHECK, GpuCheckRequest, Outcome, StepResult
from gpuready.workers.numerics import Device, Unsupported, WrongResult
from gpuready.workers.protocol import explain

_LONGEST_WAIT = 120
_MEASURES: dict[str, Callable[[Device, GpuCheckRequest], Measured]] = {
    "vram": gpu_load.memory_patterns,
    "flops": gpu_load.flops,
    "bandwidth": gpu_load.bandwidth,
    "host-copy": gpu_links.host_copy,
    "peer-copy": gpu_links.peer_copy,
    "all-reduce": gpu_links.all_reduce,
}
# GPUs share a power supply, a case and PCIe switches, so each is timed while the others work.
_ALL_AT_ONCE = ("flops", "bandwidth", "host-copy")


def versions(device: Device) -> str:
    if device.type == "cpu":
        return f"torch {torch.__version__} on the CPU, {torch.get_num_threads()} threads"
    card = torch.cuda.get_device_properties(device)
    return (
        f"torch {torch.__version__}, CUDA {torch.version.cuda}, cuDNN"
        f" {torch.backends.cudnn.version()};"
        f" {card.name}, {card.total_memory / 2**30:.1f} GiB"
    )


def memory(device: Device) -> str:
    if device.type == "cpu":
        raise Unsupported("torch keeps no count of CPU memory")
    before = torch.cuda.memory_allocated(device)
    block = torch.ones(64 * MIB, dtype=torch.uint8, device=device)
    allocated, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    if not block.numel() <= allocated - before <= reserved:
        raise RuntimeError(
            f"64 MiB was counted as {allocated - before} bytes, of {reserved} reserved"
        )
    return f"{allocated / MIB:.0f} MiB allocated, {reserved / MIB:.0f} MiB reserved"


@GPU_CHECK.handler
def handle(request: GpuCheckRequest) -> Iterator[StepResult]:
    if "folder" in request:
        threading.Thread(target=_end_when_abandoned, args=(request["folder"],), daemon=True).start()
    device, *_ = devices = numerics.devices(request["device"])
    if device.type == "cuda":
        device = devices[request["index"]]
        torch.cuda.set_device(device)
    for step in request["steps"]:
        if step in _ALL_AT_ONCE:
            _wait_for_the_others(step, request)
        start = time.perf_counter()
        outcome, (detail, figures) = _attempt(step, device, request)
        yield {
            "step": step,
            "outcome": outcome,
            "detail": detail,
            "figures": figures,
            "seconds": time.perf_counter() - start,
        }
        if device.type == "cuda":
            torch.cuda.empty_cache()  # the next step sizes itself by what is free


def _attempt(step: str, device: Device, request: GpuCheckRequest) -> tuple[Outcome, Measured]:
    if step == "nf4" and importlib.util.find_spec("bitsandbytes") is None:
        return "skipped", Measured("bitsandbytes is not installed", {})
    try:
        if step in _MEASURES:
            return "passed", _MEASURES[step](device, request)
        return "passed", Measured((globals().get(step) or getattr(numerics, step))(device), {})
    except Unsupported as reason:
        return "unsupported", Measured(str(reason), {})
    except WrongResult as error:
        return "wrong", Measured(str(error), {})
    except Exception as error:
        gpu_load.synchronize(device)  # raises again if the error has spoilt the context
        return "failed", Measured(explain(error), {})


def _wait_for_the_others(step: str, request: GpuCheckRequest) -> None:
    """The tool leaves an `ended` file for a process that will never come."""
    if "folder" not in request:
        return
    folder, end = Path(request["folder"]), time.monotonic() + _LONGEST_WAIT
    (folder / f"{step}-{request['index']}").touch()
    for other in range(request["count"]):
        signs = (folder / f"{step}-{other}", folder / f"ended-{other}")
        while not any(map(Path.exists, signs)) and time.monotonic() < end:
            time.sleep(0.01)


def _end_when_abandoned(folder: str) -> None:
    """After Ctrl-C or a kill of the tool, an hour's soak must not go on."""
    parent = os.getppid()
    while os.path.isdir(folder) and os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)
