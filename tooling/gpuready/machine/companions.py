"""Packages that are compiled against one torch, and whether the installed ones suit it."""

from __future__ import annotations

from packaging.version import Version

from gpuready.machine.gpu import Pair, dotted
from gpuready.machine.packages import Package, Packages, parse_version, satisfies
from gpuready.machine.torch_build import TorchBuild, label_cuda, read_constants

COMPANIONS = ("torchvision", "torchaudio", "xformers", "triton")
# How much of its CUDA version each compares with torch's, raising on import if they differ.
_CUDA_PARTS_COMPARED = {"torchvision": 1, "torchaudio": 2}


def numpy_is_too_new(packages: Packages, torch: Version) -> bool:
    return torch.release < (2, 3) and "numpy" in packages and packages["numpy"].version.major >= 2


def unsuitable_companions(packages: Packages, torch: TorchBuild) -> dict[str, str]:
    """What is wrong with each companion that cannot work with this torch."""
    problems = {name: _problem(packages, name, torch) for name in COMPANIONS if name in packages}
    return {name: f"{packages[name]} {problem}" for name, problem in problems.items() if problem}


def _problem(packages: Packages, name: str, torch: TorchBuild) -> str | None:
    package = packages[name]
    for demand in packages.requirements("torch"):
        if demand.name == name and not satisfies(package.version, demand):
            return f"is installed, and torch {torch} needs {demand.name}{demand.specifier}"
    for demand in packages.requirements(name):
        if demand.name == "torch" and not satisfies(torch.version, demand):
            return f"needs torch{demand.specifier}, and torch {torch} is installed"
    # Its last release names no torch, but needs one at least as new as itself.
    if name == "torchaudio" and package.version.release[:2] > torch.version.release[:2]:
        return f"is newer than torch {torch}"
    if (built_for := _built_for(package)) and not loads_beside(name, built_for, torch):
        theirs = f"CUDA {dotted(torch.cuda)}" if torch.cuda else "no CUDA"
        return f"is built for CUDA {dotted(built_for)}, and torch {torch} for {theirs}"
    return None


def loads_beside(name: str, built_for: Pair | None, torch: TorchBuild) -> bool:
    parts = _CUDA_PARTS_COMPARED.get(name)
    return not (parts and built_for) or built_for[:parts] == (torch.cuda or ())[:parts]


def _built_for(package: Package) -> Pair | None:
    """The metadata of a wheel from the default index has no label, but its version file does."""
    constants = read_constants(package.site / package.name / "version.py")
    return label_cuda(parse_version(constants.get("__version__", str(package.version))))
