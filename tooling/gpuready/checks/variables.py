"""Does torch accept the environment variables that it reads?"""

from __future__ import annotations

import os
import re

from gpuready.base.process import quote
from gpuready.checks.framework import CPU_RUN, check
from gpuready.facts.kernels import Kernels
from gpuready.findings import Finding, failed, not_applicable, passed
from gpuready.machine.torch_build import TorchBuild


@check(
    "torch.variables",
    title="torch accepts its allocator settings",
    needs=["gpu.visible"],
)
def allocator_settings(on_gpu: bool, torch: TorchBuild, kernels: Kernels) -> Finding:
    if not on_gpu:
        return CPU_RUN
    unset = not_applicable("the allocator has its default settings")
    if not any(name.endswith("_ALLOC_CONF") for name in os.environ):
        return unset
    from gpuready.machine import allocator

    release = torch.version.major, torch.version.minor
    if (name := allocator.variable_in_use(os.environ, release)) is None:
        return unset
    settings = os.environ[name]
    problem = allocator.problem(settings, release)
    if problem is None or kernels.ran:
        return passed(f"{name} is {settings!r}")
    better = allocator.corrected(settings, release)
    fix = quote(["export", f"{name}={better}"] if better else ["unset", name])
    detail = f"torch {torch} refuses {name}={settings!r}: {problem}"
    return failed("torch.bad-variable", detail, fix)


def blame_variables(kernels: Kernels) -> Finding | None:
    """For a torch that does not import or start CUDA: does it, without its own variables?"""
    launch = kernels.launch
    names = [name for name in os.environ if re.match(r"(PY)?TORCH_", name)]
    if not names or not launch.error or launch.stage not in ("starting", kernels.options.device):
        return None

    def gets_further_without(dropped: list[str]) -> bool:
        return kernels.launch_without(dropped).stage not in ("starting", launch.stage)

    if not gets_further_without(names):
        return None
    while len(names) > 1:  # images set many, so find the one by halves
        halves = names[: len(names) // 2], names[len(names) // 2 :]
        if (half := next(filter(gets_further_without, halves), None)) is None:
            break
        names = half
    detail = f"torch starts only without {', '.join(names)}: {launch.problem}"
    return failed("torch.bad-variable", detail, quote(["unset", *names]))
