"""One device under load: its memory, its matmul speed and its bandwidth, every result checked."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from gpuready.workers import numerics
from gpuready.workers.messages.gpu_check import GpuCheckRequest
from gpuready.workers.numerics import Device, Tensor, WrongResult

MIB, GIB = 2**20, 2**30
_PRETEND_FREE_ON_CPU = 512 * MIB
_PRODUCTS = 8  # in one timed round, each into its own buffer so that each can be checked
_BURSTS, _BURST_SECONDS, _REST_SECONDS = 10, 0.003, 0.05
_TILE = 128  # rows of a product that one block of a GPU's threads computes, or fewer
_ODD = 0x5851F42D4C957F2D  # a multiplier that spreads a counter over all 64 bits


class Measured(NamedTuple):
    detail: str
    figures: dict[str, float]


def synchronize(device: Device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def free_memory(device: Device) -> int:
    if device.type == "cpu":
        return _PRETEND_FREE_ON_CPU
    return int(torch.cuda.mem_get_info(device)[0])


def timed(work: Callable[[], object], calls: int, *devices: Device) -> float:
    """Seconds a call."""
    for device in devices:
        synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    for device in devices:
        synchronize(device)
    return (time.perf_counter() - start) / calls


def best_time(work: Callable[[], object], seconds: float, *devices: Device) -> float:
    """Seconds a call, in the best of four rounds that take about `seconds` in all."""
    calls = max(int(seconds / 4 / min(timed(work, 1, *devices) for _ in range(2))), 1)
    return min(timed(work, calls, *devices) for _ in range(4))


def pattern(size: int, device: Device) -> Tensor:
    """`size` bytes of words that all differ, so that one in the wrong place shows too."""
    return torch.arange(size // 8, device=device).mul_(_ODD)


def memory_patterns(device: Device, request: GpuCheckRequest) -> Measured:
    """All is written before any is read, so that no cache can answer for the memory."""
    size = 128 * MIB if device.type == "cuda" else 16 * MIB
    words = pattern(size, device)
    expected = torch.empty_like(words)
    blocks: list[Tensor] = []
    with contextlib.suppress(torch.cuda.OutOfMemoryError):  # the driver's count is not exact
        for _ in range(_testable_memory(device, request) // size):
            blocks.append(torch.empty_like(words))
    del blocks[-1:]  # room for the comparisons
    if not blocks:
        raise RuntimeError("out of memory before the test began")
    for inverse in (0, -1):  # between them, each bit holds a 0 and a 1
        masks = [(number * _ODD % 2**63) ^ inverse for number in range(len(blocks))]
        for block, mask in zip(blocks, masks, strict=True):
            torch.bitwise_xor(words, mask, out=block)
        for number, (block, mask) in enumerate(zip(blocks, masks, strict=True)):
            if not torch.equal(block, torch.bitwise_xor(words, mask, out=expected)):
                raise WrongResult(
                    f"{int((block != expected).sum())} of the words at about"
                    f" {number * size // MIB} MiB did not hold what was written"
                )
    tested = len(blocks) * size
    return Measured(f"{tested / GIB:.1f} GiB held two patterns", {"tested_bytes": tested})


def _testable_memory(device: Device, request: GpuCheckRequest) -> int:
    free = free_memory(device)
    return free // 2 if request.get("shared") or device.type == "cpu" else free - 256 * MIB


def flops(device: Device, request: GpuCheckRequest) -> Measured:
    """Published speeds are short bursts on a cool card, so we time those, and then the load."""
    side, dtype = 1024, torch.float32
    if device.type == "cuda":
        side = 8192 if free_memory(device) > 3 * GIB else 4096
        dtype = torch.bfloat16 if numerics.has_bf16(device) else torch.float16
    # Random, because zeros draw less power; and laid out as a linear layer's operands are.
    left, weight = numerics.sample(2, side, side).to(dtype)
    operands = left.to(device), weight.to(device).T
    products = torch.zeros(_PRODUCTS, side, side, dtype=dtype, device=device)
    first = torch.matmul(*operands, out=products[0]).clone()
    _compare_rows(first, left, weight)
    # A card with a low power cap, such as an L4, is at its best on the smallest.
    burst = max(_burst(*operands, products[0], side // part) for part in (4, 2, 1))

    def multiply() -> None:
        for product in products:
            torch.matmul(*operands, out=product)

    rounds: list[float] = []
    began, end = time.time(), time.monotonic() + request.get("seconds", 1)
    while not rounds or time.monotonic() < end:
        products.zero_()
        rounds.append(timed(multiply, 1, device))
        for product in products:
            if not torch.equal(product, first):
                raise WrongResult(
                    f"after {time.time() - began:.0f} s of load, the same matmul gave"
                    f" {int((product != first).sum())} of its numbers differently"
                )
    quarter = max(len(rounds) // 4, 1)
    early, late = (
        _PRODUCTS * quarter * 2 * side**3 / sum(part) / 1e12
        for part in (rounds[:quarter], rounds[-quarter:])
    )
    detail = (
        f"{burst:.3g} TFLOP/s in {str(dtype).removeprefix('torch.')} in bursts, and {late:.3g}"
        f" after {time.time() - began:.0f} s of load"
    )
    figures = {"tflops": burst, "tflops_at_first": early, "tflops_sustained": late}
    return Measured(detail, figures | {"load_began": began, "load_ended": time.time()})


def _compare_rows(product: Tensor, left: Tensor, weight: Tensor) -> None:
    """One row through each band of tiles, each by itself, against float64 on the CPU."""
    rows = [start + start // _TILE * 37 % _TILE for start in range(0, len(left), _TILE)]
    chosen = left[rows].double()
    expected = torch.cat([chosen @ part.double().T for part in weight.split(1024)], dim=1)
    for row, got, wanted in zip(rows, product[rows].cpu(), expected, strict=True):
        what = f"row {row} of the timed matmul"
        numerics.compare(what, got, wanted, numerics.TOLERANCES[product.dtype])


def _burst(left: Tensor, right: Tensor, space: Tensor, side: int) -> float:
    """TFLOP/s. The rests keep a card with a low power cap at its full clock."""
    left, right = left[:side, :side].contiguous(), right.T[:side, :side].contiguous().T
    product = space.view(-1)[: side * side].view(side, side)

    def multiply() -> None:
        torch.matmul(left, right, out=product)

    calls = int(_BURST_SECONDS / min(timed(multiply, 1, left.device) for _ in range(2))) + 1
    seconds = []
    for _ in range(_BURSTS):
        time.sleep(_REST_SECONDS)
        seconds.append(timed(multiply, calls, left.device))
    return 2 * side**3 / min(seconds) / 1e12


def bandwidth(device: Device, _: GpuCheckRequest) -> Measured:
    size = min(GIB, free_memory(device) // 4 // MIB * MIB)  # far larger than any cache
    source = pattern(size, device)
    copy = torch.zeros_like(source)
    speed = 2 * size / best_time(lambda: copy.copy_(source), 0.5, device) / 1e9
    if not torch.equal(copy, source):
        raise WrongResult("a copy differs from its source")
    return Measured(f"{speed:.0f} GB/s, read and written", {"bandwidth": speed})
