"""One rank of a preflight across machines: trade reports, then run a checked, timed all-reduce."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from datetime import timedelta

import torch
from torch import distributed

from gpuready.workers.messages.proofs import NODES, AllReduce, Meeting, NodeReport, NodesRequest

_FLOATS, _ROUNDS = 4 * 2**20, 5


@NODES.handler
def handle(request: NodesRequest) -> Iterator[Meeting]:
    timeout, own = timedelta(seconds=request["timeout"]), request["report"]
    yield {"reports": None, "all_reduce": None}
    distributed.init_process_group("gloo", timeout=timeout)
    reports = _trade({**own, "node": int(os.environ["GROUP_RANK"])})
    yield {"reports": reports, "all_reduce": None}
    # A node that cannot use its GPU would leave the others waiting in NCCL.
    devices = {report["facts"]["device"] for report in reports}
    if len(devices) == 1 and not any(report["cause"] for report in reports):
        yield {"reports": reports, "all_reduce": _all_reduce(devices.pop() or "cpu", timeout)}
    distributed.barrier()
    distributed.destroy_process_group()


def _trade(report: NodeReport) -> list[NodeReport]:
    """As JSON in tensors: `all_gather_object` would unpickle what other machines send."""
    data, world = json.dumps(report).encode(), distributed.get_world_size()
    size = torch.tensor([len(data)])
    distributed.all_reduce(size, distributed.ReduceOp.MAX)
    own = torch.frombuffer(bytearray(data.ljust(int(size))), dtype=torch.uint8)
    gathered = [torch.empty_like(own) for _ in range(world)]
    distributed.all_gather(gathered, own)
    reports = (json.loads(bytes(tensor.tolist())) for tensor in gathered)
    return list({report["node"]: report for report in reports}.values())


def _all_reduce(kind: str, timeout: timedelta) -> AllReduce:
    backend = "nccl" if kind == "cuda" else "gloo"
    device = (
        torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if kind == "cuda"
        else torch.device("cpu")
    )
    if kind == "cuda":
        torch.cuda.set_device(device)
    group = distributed.new_group(backend=backend, timeout=timeout)
    world, pattern = (
        distributed.get_world_size(),
        (torch.arange(_FLOATS, device=device) % 251).float(),
    )
    seconds = []
    for _ in range(_ROUNDS):
        values = pattern * (distributed.get_rank() + 1)
        start = time.perf_counter()
        distributed.all_reduce(values, group=group)
        # Whole numbers this small add exactly in any order. The comparison also waits for the GPU.
        if not torch.equal(values, pattern * (world * (world + 1) // 2)):
            raise ValueError(f"the {backend} all-reduce gave wrong sums")
        seconds.append(time.perf_counter() - start)
    return {"backend": backend, "ranks": world, "bytes": 4 * _FLOATS, "seconds": min(seconds)}
