"""The long compatibility test on one device, reported a step at a time."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Callable, Iterator

import torch

from gpuready.workers import numerics
from gpuready.workers.messages.gpu_check import GPU_CHECK, GpuCheckRequest, Outcome, StepResult
from gpuready.workers.numerics import Device, Unsupported, WrongResult
from gpuready.workers.protocol import explain

_MEASURE_SECONDS = 0.5
_MIB = 2**20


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
    block = torch.ones(64 * _MIB, dtype=torch.uint8, device=device)
    allocated, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    if not block.numel() <= allocated - before <= reserved:
        raise WrongResult(
            f"64 MiB was counted as {allocated - before} bytes, of {reserved} reserved"
        )
    return f"{allocated / _MIB:.0f} MiB allocated, {reserved / _MIB:.0f} MiB reserved"


def flops(device: Device) -> str:
    side, dtype = 1024, torch.float32
    if device.type == "cuda":
        side, dtype = 4096, torch.bfloat16 if numerics.has_bf16(device) else torch.float16
    matrix = numerics.sample(side, side).to(device, dtype)
    result = torch.empty_like(matrix)
    seconds = _time(lambda: torch.matmul(matrix, matrix, out=result), device)
    if not bool(torch.isfinite(result).all()):
        raise WrongResult("the timed matmul holds NaN or infinity")
    return f"{2 * side**3 / seconds / 1e12:.3g} TFLOP/s in {str(dtype).removeprefix('torch.')}"


def bandwidth(device: Device) -> str:
    source = torch.ones(256 * _MIB, dtype=torch.uint8, device=device)  # larger than any cache
    copy = torch.zeros_like(source)
    seconds = _time(lambda: copy.copy_(source), device)
    if not torch.equal(copy, source):
        raise WrongResult("a copy differs from its source")
    return f"{2 * source.numel() / seconds / 1e9:.0f} GB/s, read and written"


def _time(work: Callable[[], object], device: Device) -> float:
    """Seconds a call, doubling the calls until they take long enough; the short rounds warm up."""
    calls = 2
    while True:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        elapsed = time.perf_counter() - start
        if elapsed >= _MEASURE_SECONDS / 2 and calls > 2:
            return elapsed / calls
        calls *= 2


@GPU_CHECK.handler
def handle(request: GpuCheckRequest) -> Iterator[StepResult]:
    device = numerics.devices(request["device"])[request["index"]]
    for step in request["steps"]:
        start = time.perf_counter()
        outcome, detail = _attempt(step, device)
        seconds = time.perf_counter() - start
        yield {"step": step, "outcome": outcome, "detail": detail, "seconds": seconds}


def _attempt(step: str, device: Device) -> tuple[Outcome, str]:
    if step == "nf4" and importlib.util.find_spec("bitsandbytes") is None:
        return "skipped", "bitsandbytes is not installed"
    try:
        return "passed", (globals().get(step) or getattr(numerics, step))(device)
    except Unsupported as reason:
        return "unsupported", str(reason)
    except Exception as error:
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # raises again if the error has spoilt the context
        return "failed", explain(error)
