"""The devices that a run has, and the environment variables that hold it to them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace

from gpuready.machine.driver import Driver
from gpuready.machine.gpu import Gpu
from gpuready.plan.cluster import Cluster
from gpuready.workers.client import WITHOUT_GPU, Variables

# Older drivers claim peer-to-peer on the RTX 40 series, which has none, and NCCL then hangs.
_FIRST_DRIVER_TO_DENY_P2P = (550, 40, 7)
_WITHOUT_P2P = ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE")


@dataclass(frozen=True)
class Hardware:
    gpus: tuple[Gpu, ...] = ()  # of one node, in CUDA's order
    driver: Driver | None = None  # None on a CPU, and for cards that are not in this machine
    cluster: Cluster | None = None
    is_counted: bool = True  # false for a card that was named without a number

    @classmethod
    def unnamed(cls, *, has_bf16: bool) -> Hardware:
        """One GPU of another machine, of which no more is known."""
        return cls((Gpu(0, "GPU", capability=(8, 0) if has_bf16 else (7, 5)),))

    @property
    def is_elsewhere(self) -> bool:
        return bool(self.gpus) and self.driver is None

    @property
    def local_device(self) -> str:
        """What a worker on this machine computes on."""
        return "cuda" if self.driver else "cpu"

    @property
    def nodes(self) -> int:
        return self.cluster.nodes if self.cluster else 1

    @property
    def processes(self) -> int:
        """On one node."""
        return self.cluster.processes if self.cluster else max(len(self.gpus), 1)

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes

    @property
    def has_bf16(self) -> bool:
        return bool(self.gpus) and all((gpu.capability or (0, 0)) >= (8, 0) for gpu in self.gpus)

    def first(self, count: int) -> Hardware:
        return replace(self, gpus=self.gpus[:count])

    def spread(self, processes: int, nodes: int = 1) -> Hardware:
        """As a launcher's config asks, with that many processes on each node."""
        gpus = self.gpus if self.is_counted else self.gpus[:1] * processes
        return replace(self, gpus=gpus[:processes], cluster=Cluster(nodes, processes))

    @property
    def variables(self) -> Variables:
        """For every worker that stands for the run, and for the run itself."""
        if self.driver is None:
            return WITHOUT_GPU
        mask = self.driver.mask
        names = mask.split(",") if mask else [str(n) for n in range(len(self.gpus))]
        # Even one process: transformers would split each batch over every GPU that it can see.
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(names[: len(self.gpus)])}
        if _claims_p2p_wrongly(self.driver):
            variables |= {name: os.environ.get(name, "1") for name in _WITHOUT_P2P}
        return variables


def _claims_p2p_wrongly(driver: Driver) -> bool:
    """Hidden GPUs count too: accelerate sees them, and refuses to start even on one."""
    gpus = driver.nvml.gpus
    version = tuple(map(int, re.findall(r"\d+", driver.version or "")))
    return (
        len(gpus) > 1
        and any("RTX 40" in gpu.name for gpu in gpus)
        and version < _FIRST_DRIVER_TO_DENY_P2P
    )
