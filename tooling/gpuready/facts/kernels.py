"""torch imported in the target interpreter, and kernels launched on each device."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from gpuready.facts.options import Options
from gpuready.machine.proofs import WORKER_TIMEOUT, Proofs, circumstances
from gpuready.workers import client
from gpuready.workers.messages.proofs import KERNELS, KernelRequest, Launched


@dataclass(frozen=True)
class Kernels:
    proofs: Proofs
    options: Options
    variables: client.Variables

    @cached_property
    def launch(self) -> client.Reply[Launched]:
        return self.launch_without([])

    def launch_without(self, variables: list[str]) -> client.Reply[Launched]:
        request: KernelRequest = {"device": self.options.device}
        env = {**self.variables, **dict.fromkeys(variables)}
        if self.options.device == "cpu":  # a GPU may have failed since
            return self.proofs.call(KERNELS, request, depends_on=[circumstances(), env], env=env)
        python = self.proofs.environment.interpreter.executable
        return client.call(python, KERNELS, request, timeout=WORKER_TIMEOUT, env=env)

    @property
    def ran(self) -> bool:
        """For settling a doubt that the files leave. Never true under `--quick`."""
        return not self.options.quick and not self.launch.problem
