"""The target's torch and packages, each fact read once and only if it is asked for."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement

from gpuready.machine import elf
from gpuready.machine.interpreter import Interpreter
from gpuready.machine.loader import Trace, trace_torch
from gpuready.machine.packages import Package, Packages, is_nvidia_library, parse_version, satisfies
from gpuready.machine.torch_build import TorchBuild, read_torch_build

_LIBRARY = re.compile(r"\.so(\.\d+)*$")
# Slim images delete these, and training never loads them.
_OPTIONAL = re.compile(
    r"nvperf|libcheckpoint|pcsampling|nvblas|cufftw|cusolverMg|\.alt\.|_rdma|nvtx3"
    r"|/nvshmem_(?:bootstrap|transport)|test|libbackend_with"
)


@dataclass(frozen=True)
class Damage:
    package: Package
    file: str
    overwritten_by: Package | None = None
    missing: bool = False


class Environment:
    def __init__(self, interpreter: Interpreter):
        self.interpreter = interpreter

    @cached_property
    def packages(self) -> Packages:
        return Packages(self.interpreter.path, self.interpreter.markers)

    @cached_property
    def torch(self) -> TorchBuild | None:
        return read_torch_build(self.interpreter.torch) if self.interpreter.torch else None

    @cached_property
    def torch_needs(self) -> dict[str, list[Requirement]]:
        return self.packages.closure([Requirement("torch")])

    @cached_property
    def nvidia_wheels(self) -> list[Package]:
        """Those that torch asks for and that are installed."""
        names = sorted(filter(is_nvidia_library, self.torch_needs))
        return [self.packages[name] for name in names if name in self.packages]

    @cached_property
    def wheel_libraries(self) -> dict[str, Path]:
        """The CUDA libraries that came with torch, by file name."""
        return {
            os.path.basename(file): package.site / file
            for package in self.nvidia_wheels
            for file in package.files
            if file.startswith(("nvidia/", "cusparselt/")) and _LIBRARY.search(file)
        }

    @cached_property
    def unmet(self) -> list[tuple[Requirement, Package | None]]:
        """torch's demands of NVIDIA's wheels that are not met, with what is installed instead."""
        return [
            (demand, self.packages.get(name))
            for name, demands in sorted(self.torch_needs.items())
            if is_nvidia_library(name)
            for demand in demands
            if name not in self.packages or not satisfies(self.packages[name].version, demand)
        ]

    def is_older_than_wanted(self, demand: Requirement) -> bool:
        wanted = [parse_version(part.version) for part in demand.specifier if part.operator != "<"]
        return any(self.packages[demand.name].version < version for version in wanted)

    @cached_property
    def absent_imports(self) -> list[str]:
        """The pure Python packages that torch needs on every platform, and that are not there."""
        return [
            demand.name
            for demand in self.packages.requirements("torch")
            if demand.marker is None
            and demand.name not in (*self.packages, "setuptools", "triton")
            and not is_nvidia_library(demand.name)
        ]

    @cached_property
    def trace(self) -> Trace | None:
        return trace_torch(self.interpreter, self.wheel_libraries)

    @cached_property
    def damage(self) -> list[Damage]:
        """Files of torch and its CUDA wheels that are not as they were installed."""
        owners = [self.packages["torch"]] if "torch" in self.packages else []
        found = (
            self._inspect(package, file, size)
            for package in owners + self.nvidia_wheels
            for file, size in package.files.items()
            if file.endswith(".py") or (".so" in file and _LIBRARY.search(file))
        )
        return [damage for damage in found if damage and not _OPTIONAL.search(damage.file)]

    def _inspect(self, package: Package, file: str, recorded: int | None) -> Damage | None:
        path = f"{package.site}/{file}"
        try:
            size = os.stat(path).st_size
        except OSError:
            return Damage(package, file, missing=True)
        if size == recorded or recorded is None or file.endswith(".py"):  # people patch those
            return None
        for name, other in self.packages.items():
            if is_nvidia_library(name) and other.files.get(file) == size:
                return Damage(package, file, overwritten_by=other)
        return None if elf.is_whole(Path(path)) else Damage(package, file)
