"""torch imported in the target interpreter, and kernels launched on each device."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gpuready.facts.options import Options
from gpuready.machine.proofs import WORKER_TIMEOUT
from gpuready.workers import client
from gpuready.workers.messages.proofs import KERNELS, KernelRequest, Launched


@dataclass(frozen=True)
class Kernels:
    python: Path
    options: Options
    variables: client.Variables

    @cached_property
    def launch(self) -> client.Reply[Launched]:
        return self.launch_without([])

    def launch_without(self, variables: list[str]) -> client.Reply[Launched]:
        request: KernelRequest = {"device": self.options.device}
        env = {**self.variables, **dict.fromkeys(variables)}
        return client.call(self.python, KERNELS, request, timeout=WORKER_TIMEOUT, env=env)

    @property
    def ran(self) -> bool:
        """For settling a doubt that the files leave. Never true under `--quick`."""
        return not self.options.quick and not self.launch.problem
