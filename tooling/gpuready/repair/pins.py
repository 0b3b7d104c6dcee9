"""The versions that `setup` installed for a config, kept beside it for the next machine."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write
from gpuready.machine.companions import COMPANIONS
from gpuready.machine.packages import Packages, is_nvidia_library

_HEADER = "# From `gpuready setup`, which installs these again. Delete this file to choose anew.\n"


def pins_file(config: Path) -> Path:
    return config.with_name(f"{config.stem}.pins.txt")


def read_pins(file: Path) -> dict[str, str]:
    pins: dict[str, str] = {}
    lines = file.read_text("utf-8", "replace").splitlines() if file.is_file() else []
    for number, line in enumerate(lines, 1):
        if not (text := line.partition("#")[0].strip()):
            continue
        name, _, version = map(str.strip, text.partition("=="))
        try:
            pins[canonicalize_name(Requirement(name).name)] = Version(version).public
        except (InvalidRequirement, InvalidVersion):
            problem = f"{short_path(file)}:{number} is not of the form NAME==VERSION"
            raise UserError(problem, "correct it, or delete the file") from None
    return pins


def installed_pins(packages: Packages, roots: Iterable[str]) -> dict[str, str]:
    """Without what depends on the kind of machine: torch's variant and all that follows it."""
    return {
        name: packages[name].version.public
        for name in packages.closure(map(Requirement, ("torch", *roots)))
        if name in packages and name not in (*COMPANIONS, "flash-attn")
        if not is_nvidia_library(name)
    }


def record_pins(file: Path, now: dict[str, str]) -> list[str]:
    """Add what the file lacks, and return a note if the environment departs from it."""
    pins = read_pins(file)
    if now.keys() - pins.keys():
        lines = (f"{name}=={version}\n" for name, version in sorted((now | pins).items()))
        atomic_write(file, _HEADER + "".join(lines))
    others = [f"{n} {now[n]} for {pins[n]}" for n in pins if now.get(n, pins[n]) != pins[n]]
    return [f"unlike {short_path(file)}, this has {', '.join(others)}"] if others else []
