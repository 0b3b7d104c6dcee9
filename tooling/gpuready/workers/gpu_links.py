"""Copies between a device and the host or its peers, each checked and timed."""

from __future__ import annotations

import itertools
import os
from datetime import timedelta

import torch

from gpuready.workers import numerics
from gpuready.workers.gpu_load import MIB, Measured, best_time, pattern, timed
from gpuready.workers.messages.gpu_check import GpuCheckRequest
from gpuready.workers.numerics import Device, Tensor, WrongResult

_ALL_REDUCE_TIMEOUT = timedelta(seconds=60)


def _size(device: Device) -> int:
    return 256 * MIB if device.type == "cuda" else 8 * MIB


def _copy_speed(source: Tensor, target: Tensor, seconds: float) -> float:
    """GB/s."""
    devices = source.device, target.device
    best = best_time(lambda: target.copy_(source, non_blocking=True), seconds, *devices)
    return float(source.numel() * source.element_size() / best / 1e9)


def host_copy(device: Device, _: GpuCheckRequest) -> Measured:
    """From pinned memory, as data loaders and offloading do."""
    sent = pattern(_size(device), "cpu")
    returned, there = torch.zeros_like(sent), torch.zeros_like(sent, device=device)
    if device.type == "cuda":
        sent, returned = sent.pin_memory(), returned.pin_memory()
    up, down = _copy_speed(sent, there, 0.5), _copy_speed(there, returned, 0.5)
    if not torch.equal(returned, sent):
        raise WrongResult("a copy to the device and back differs from what was sent")
    detail = f"{up:.1f} GB/s from the host and {down:.1f} back"
    return Measured(detail, {"from_host": up, "to_host": down})


def peer_copy(device: Device, request: GpuCheckRequest) -> Measured:
    """Every pair, both ways. Behind a badly set IOMMU, these copies lose their data silently."""
    count, size = request["count"], _size(device) // 4
    devices = numerics.devices("cuda")[:count] if device.type == "cuda" else [device] * count
    sent = pattern(size, "cpu")
    sources = [sent.to(each) for each in devices]
    speeds = []
    for origin, goal in itertools.permutations(range(count), 2):
        target = torch.zeros_like(sources[goal])
        speeds.append(_copy_speed(sources[origin], target, 0.04))
        if not torch.equal(target, sources[goal]):
            raise WrongResult(f"a copy from CUDA's device {origin} to {goal} arrived damaged")
    detail = f"{min(speeds):.1f} to {max(speeds):.1f} GB/s between pairs"
    return Measured(detail, {"slowest": min(speeds), "fastest": max(speeds)})


def all_reduce(device: Device, request: GpuCheckRequest) -> Measured:
    from torch import distributed

    rank, world = request["index"], request["count"]
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = distributed.FileStore(os.path.join(request["folder"], "store"), world)
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=world, timeout=_ALL_REDUCE_TIMEOUT
    )
    # Whole numbers this small add exactly in any order.
    counts = (torch.arange(_size(device) // 4, device=device) % 251).float()
    values, seconds, right = torch.empty_like(counts), [], True
    for _ in range(6):  # the same on every rank, even after a wrong sum, or the others would wait
        torch.mul(counts, rank + 1, out=values)
        seconds.append(timed(lambda: distributed.all_reduce(values), 1, device))
        right &= torch.equal(values, counts * (world * (world + 1) // 2))
    distributed.destroy_process_group()
    if not right:
        raise WrongResult(f"the {backend} all-reduce gave wrong sums")
    # Bus bandwidth, as nccl-tests defines it.
    speed = _size(device) / min(seconds) / 1e9 * 2 * (world - 1) / world
    return Measured(f"{speed:.1f} GB/s over {backend}, on {world} devices", {"bus": speed})
