"""torchrun's options, for a run on several GPUs or machines."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from gpuready.base.process import Argument


@dataclass(frozen=True)
class Cluster:
    nodes: int
    processes: int  # on this node
    join_timeout: int = 300
    options: dict[str, str] = field(default_factory=dict)  # the rest, by torchrun's own names

    @property
    def flags(self) -> list[str]:
        """As both torchrun and our own commands take them."""
        given = {"nnodes": str(self.nodes), "nproc-per-node": str(self.processes), **self.options}
        return [word for name, value in given.items() for word in (f"--{name}", value)]

    def launcher(self, python: Path) -> list[Argument]:
        alone = ["--standalone"] if self.nodes == 1 and not self.options else []
        # The static rendezvous reads the first of these, and c10d the others.
        limits = ",".join(
            f"{name}={self.join_timeout}" for name in ("timeout", "join_timeout", "read_timeout")
        )
        return [python, "-m", "torch.distributed.run", *self.flags, *alone, "--rdzv-conf", limits]
