"""Which torch builds a machine can run, best first. Pure."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from gpuready.base.errors import UserError
from gpuready.catalog import builds as catalog
from gpuready.catalog.builds import Build
from gpuready.machine.architectures import listed
from gpuready.machine.gpu import Pair, dotted
from gpuready.machine.torch_build import TorchBuild, label_cuda


@dataclass(frozen=True)
class Machine:
    python: Pair
    system: str = "Linux"
    arch: str = "x86_64"
    glibc: Pair | None = (2, 35)
    capabilities: tuple[Pair, ...] = ()  # none for a CPU run
    driver_cuda: Pair = (0, 0)

    @property
    def builds(self) -> tuple[Build, ...]:
        return catalog.builds(self.system, self.arch)

    def find(self, version: Version) -> Build | None:
        return next((build for build in self.builds if build.torch.version == version), None)


def gpu_obstacle(torch: TorchBuild, machine: Machine) -> str | None:
    """Why this torch cannot use the machine's GPUs, as far as is known of it."""
    if not machine.capabilities:
        return None
    if torch.cuda is None:
        return "it has no CUDA"
    if not torch.suits_driver(machine.driver_cuda):
        return f"it needs CUDA {torch.cuda[0]}, and the driver runs up to {machine.driver_cuda[0]}"
    for gpu in machine.capabilities:
        if torch.architectures and not torch.has_binary_for(gpu):
            return f"it has code for capability {listed(torch.architectures)}, not {dotted(gpu)}"
    return None


def obstacle(build: Build, machine: Machine) -> str | None:
    oldest, newest = build.pythons
    if not oldest <= machine.python <= newest:
        return (
            f"it is for Python {dotted(oldest)} to {dotted(newest)}, not {dotted(machine.python)}"
        )
    if machine.system == "Linux" and (machine.glibc or (0, 0)) < build.glibc:
        found = dotted(machine.glibc) if machine.glibc else "none"
        return f"it needs glibc {dotted(build.glibc)}, and this system has {found}"
    # Without a label, only the downloaded wheel can tell.
    return gpu_obstacle(build.torch, machine) if build.torch.version.local else None


def why_not(wanted: Version, machine: Machine) -> str | None:
    if build := machine.find(wanted):
        return obstacle(build, machine)
    if any(build.version == Version(wanted.public) for build in machine.builds):
        return f"there is no such build for {machine.system} on {machine.arch}"
    return obstacle(Build.unlisted(wanted), machine)


def rank(builds: Iterable[Build], machine: Machine, near: Version) -> list[Build]:
    """The builds that run here, by their distance from the one wanted."""
    cuda = label_cuda(near) or (0, 0)

    def distance(build: Build) -> tuple[object, ...]:
        own, series = build.torch.cuda or (0, 0), build.version.minor
        return (
            build.torch.version != near,
            (build.torch.cuda is None) != (cuda == (0, 0)),
            catalog.is_troubled_on(build.torch, machine.capabilities),
            catalog.tested_stack(build.version, machine.python) is None,
            abs(series - near.minor),
            -series,
            build.version != Version(near.public),
            -build.version.micro,
            abs(own[0] - cuda[0]),
            abs(own[1] - cuda[1]),
        )

    return sorted((build for build in builds if not obstacle(build, machine)), key=distance)


def matching(spec: str, machine: Machine) -> list[Build]:
    """The builds that `--torch` names: 2.7.1, 2.7.1+cu128, 2.7, torch==2.7.1 or >=2.6."""
    text = spec.strip().removeprefix("torch").strip()
    try:
        exact = Version(text.lstrip("= "))
    except InvalidVersion:
        exact = None
    if exact is not None:
        text = f"=={exact}.*" if len(exact.release) < 3 and not exact.local else f"=={exact}"
    try:
        specifier = SpecifierSet(text or "?")
    except InvalidSpecifier as error:
        raise UserError(
            f"--torch cannot be {spec!r}", "use 2.7.1, 2.7.1+cu128 or '>=2.6'"
        ) from error
    found = [build for build in machine.builds if specifier.contains(build.torch.version)]
    if found or exact is None or any(b.version == Version(exact.public) for b in machine.builds):
        return found
    return [Build.unlisted(exact)]
