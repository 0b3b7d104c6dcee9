"""The training stack, and what its packages demand of torch and of each other."""

from __future__ import annotations

from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.version import Version

from gpuready.machine.packages import Packages, satisfies

STACK = ("transformers", "peft", "trl", "bitsandbytes", "datasets", "accelerate")
FOR_TRACING = ("transformers", "peft", "accelerate")  # which every trainer imports too
CORE = (*FOR_TRACING, "trl", "datasets", "tokenizers")  # whose versions other trainers pin
# transformers checks these on import. Other unmet pins, such as fsspec's, are common and harmless.
_ENFORCED = (*STACK, "tokenizers", "huggingface-hub", "safetensors")


def demand_on_torch(packages: Packages, name: str) -> Requirement | None:
    # 5.19 declares torch 2.5, and crashes on it.
    if name == "transformers" and packages[name].version.release[:2] == (5, 19):
        return Requirement("torch>=2.6")
    # transformers names torch only in an extra, and below that version acts as if it were absent.
    extras = ["torch"] if name == "transformers" else []
    return next((r for r in packages.requirements(name, extras) if r.name == "torch"), None)


def conflicts(packages: Packages, torch: Version) -> Iterator[str]:
    for name in (name for name in STACK if name in packages):
        demand = demand_on_torch(packages, name)
        if demand and not satisfies(torch, demand):
            yield f"{packages[name]} needs torch{demand.specifier}, and {torch} is installed"
        for demand in packages.requirements(name):
            found = packages.get(demand.name)
            if found and demand.name in _ENFORCED and not satisfies(found.version, demand):
                wanted = f"{demand.name}{demand.specifier}"
                yield f"{packages[name]} needs {wanted}, and {found.version} is installed"


def missing(packages: Packages) -> list[str]:
    """Packages of the stack that are absent, or else those that it cannot do without."""
    absent = [name for name in STACK if name not in packages]
    needed = {demand.name for name in STACK for demand in packages.requirements(name)}
    absent = absent or sorted(needed & {*_ENFORCED, "numpy"} - {*packages})
    # This triton imports setuptools without asking for it, and uv installs none.
    if "triton" in packages and packages["triton"].version.release < (3, 2):
        absent += [] if "setuptools" in packages else ["setuptools"]
    return absent
