"""Does bitsandbytes have a binary for this torch and this GPU?"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from gpuready.base.process import Command
from gpuready.checks.framework import CPU_RUN, check
from gpuready.facts.commands import Commands
from gpuready.findings import Finding, failed, not_applicable, passed, warned
from gpuready.machine.architectures import listed, read_architectures
from gpuready.machine.gpu import Pair, dotted
from gpuready.machine.packages import Package
from gpuready.plan.hardware import Hardware
from gpuready.trainers.trainer import Reading, Trainer

if TYPE_CHECKING:
    from gpuready.machine.environment import Environment
    from gpuready.machine.torch_build import TorchBuild

_FIRST_TO_TRY_NEIGHBOURS = (0, 50)  # older bitsandbytes needs a binary for the exact CUDA version


@check(
    "stack.bitsandbytes",
    title="bitsandbytes has a binary for this CUDA and GPU",
    needs=["stack.installed", "torch.arch"],
)
def binary(
    reading: Reading,
    trainer: Trainer,
    environment: Environment,
    torch: TorchBuild,
    hardware: Hardware,
    commands: Commands,
) -> Finding:
    if not hardware.driver or torch.cuda is None:
        return CPU_RUN
    is_needed = reading.plan is None or reading.plan.needs_bitsandbytes
    if not is_needed and "bitsandbytes" not in trainer.imports:
        return not_applicable("the run does not use it")
    package, report = environment.packages["bitsandbytes"], failed if is_needed else warned
    override = os.environ.get("BNB_CUDA_VERSION")
    binaries = _binaries(package)
    binary = _choose(package, binaries, torch.cuda, override)
    if binary is None and override is not None:
        detail = f"BNB_CUDA_VERSION={override!r} names no CUDA {torch.cuda[0]} binary of {package}"
        return report("stack.bitsandbytes", detail, Command("unset BNB_CUDA_VERSION"))
    if binary is None:
        found = ", ".join(map(dotted, sorted(binaries))) or "none"
        detail = f"{package} has binaries for CUDA {found}; torch needs {dotted(torch.cuda)}"
        return report("stack.bitsandbytes", detail, commands.reinstall_bitsandbytes())
    architectures = read_architectures(binary)
    for gpu in hardware.gpus if architectures else ():
        if gpu.capability and not any(a.runs_on(gpu.capability) for a in architectures):
            detail = (
                f"{package} has code for {listed(architectures)}; {gpu.label}"
                f" needs {dotted(gpu.capability)}"
            )
            too_old = gpu.capability < architectures[0].capability
            fix: str = commands.reinstall_bitsandbytes()
            if too_old:
                fix = "use a newer GPU, or neither 4-bit weights nor an 8-bit optimizer"
            return report("stack.bitsandbytes", detail, fix)
    return passed(f"it will load {binary.name}")


def _binaries(package: Package) -> dict[Pair, Path]:
    return {
        (int(match[1]), int(match[2])): path
        for path in (package.site / "bitsandbytes").glob("*.so")
        if (match := re.fullmatch(r"libbitsandbytes_cuda(\d+)(\d)\.so", path.name))
    }


def _choose(
    package: Package, binaries: dict[Pair, Path], cuda: Pair, override: str | None
) -> Path | None:
    """The binary that bitsandbytes would load, if it suits this torch."""
    usable = {version: path for version, path in binaries.items() if version[0] == cuda[0]}
    if override is not None:
        return next((p for p in usable.values() if p.name.endswith(f"cuda{override}.so")), None)
    if package.version.release < _FIRST_TO_TRY_NEIGHBOURS or not usable:
        return usable.get(cuda)
    return usable[max((version for version in usable if version <= cuda), default=min(usable))]
