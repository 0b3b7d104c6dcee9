"""Finding an nvcc whose programs this driver starts and this GPU runs."""

from __future__ import annotations

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuready.base import process
from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.machine.gpu import Pair, dotted
from gpuready.project import Project

_OLDEST = (11, 2)  # for C++17 and --list-gpu-arch
_ARCH_WITHOUT_GPU = 80
_TURING, _BLACKWELL = (7, 5), (10, 0)  # CUDA 13 starts at the one, and the other needs 12.8


class NoToolkit(UserError):
    pass


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: Pair
    architectures: tuple[int, ...]  # as nvcc writes them: 86 is capability 8.6

    def arch_for(self, capability: Pair) -> int | None:
        """Code for X.0 runs on every later X.y. A nearer target may be a Jetson's, as 87 is."""
        major, minor = capability
        return next((a for a in (major * 10 + minor, major * 10) if a in self.architectures), None)

    def targets(self, gpus: Sequence[Pair]) -> tuple[int, ...]:
        return tuple(sorted({self.arch_for(gpu) or 0 for gpu in gpus})) or (_ARCH_WITHOUT_GPU,)

    def objection(self, driver_cuda: Pair | None, gpus: Sequence[Pair]) -> str | None:
        name = f"{short_path(self.nvcc)} is CUDA {dotted(self.version)}"
        if self.version < _OLDEST:
            return f"{name}, and the engine needs {dotted(_OLDEST)} or later"
        # A later minor version is fine, since we ship no PTX for the driver to compile.
        if driver_cuda and self.version[0] > driver_cuda[0]:
            return f"{name}, whose programs do not start on this CUDA {dotted(driver_cuda)} driver"
        for gpu in gpus:
            if self.arch_for(gpu) is None:
                return f"{name}, which cannot target compute capability {dotted(gpu)}"
        return None


def choose_toolkit(project: Project, driver_cuda: Pair | None, gpus: Sequence[Pair]) -> Toolkit:
    objections: dict[Pair, str] = {}  # one toolkit is often found by several paths
    for toolkit in filter(None, map(_describe, dict.fromkeys(_candidates(project)))):
        if (objection := toolkit.objection(driver_cuda, gpus)) is None:
            return toolkit
        objections.setdefault(toolkit.version, objection)
    problem = "; ".join(objections.values()) or "there is no nvcc, the CUDA compiler"
    if named := os.environ.get("CUDACXX"):
        problem += f" (only CUDACXX={named} was tried; unset it to look further)"
    raise NoToolkit(problem, install_command(project, driver_cuda, gpus), code="cuda.no-toolkit")


def install_command(
    project: Project, driver_cuda: Pair | None, gpus: Sequence[Pair]
) -> process.Command:
    """Installs a suitable nvcc where `choose_toolkit` looks."""
    if (driver_cuda or (13, 0)) >= (13, 0) and all(gpu >= _TURING for gpu in gpus):
        wheels = "cuda-toolkit[nvcc,cccl,crt,cudart,nvvm]==13.0.*"
        return process.quote([short_path(sys.executable), "-m", "pip", "install", wheels])
    # Before CUDA 13, NVIDIA's wheels hold only parts of the compiler.
    version = "12.8" if any(gpu >= _BLACKWELL for gpu in gpus) else "12.4"
    if driver_cuda and driver_cuda < (12, 0):
        return process.quote(["apt-get", "install", "cuda-nvcc-11-8", "cuda-cudart-dev-11-8"])
    if conda := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None):
        place = ["-p", str(_own_prefix(project)), "-c", "conda-forge"]
        return process.quote([conda, "create", "-y", *place, f"cuda-nvcc={version}"])
    suffix = version.replace(".", "-")
    return process.quote(["apt-get", "install", f"cuda-nvcc-{suffix}", f"cuda-cudart-dev-{suffix}"])


def _own_prefix(project: Project) -> Path:
    return project.state() / "cuda"


def _candidates(project: Project) -> Iterator[Path]:
    if named := os.environ.get("CUDACXX"):
        yield Path(shutil.which(named) or named).absolute()
        return
    if on_path := shutil.which("nvcc"):
        yield Path(on_path).absolute()
    homes = [
        *(Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)),
        _own_prefix(project),
        *Path(sysconfig.get_path("purelib")).glob("nvidia/cu[0-9]*"),
        *sorted(Path("/usr/local").glob("cuda*"), reverse=True),
    ]
    yield from (home.resolve() / "bin/nvcc" for home in homes)


def _describe(nvcc: Path) -> Toolkit | None:
    if not shutil.which(nvcc):
        return None
    release = re.search(r"release (\d+)\.(\d+)", process.run([nvcc, "--version"]).stdout)
    if not release:
        return None
    listed = re.findall(r"compute_(\d+)\b", process.run([nvcc, "--list-gpu-arch"]).stdout)
    return Toolkit(nvcc, (int(release[1]), int(release[2])), tuple(sorted(map(int, listed))))
