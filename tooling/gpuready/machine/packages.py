"""The packages installed in another interpreter, read from their metadata on disk.

importlib.metadata takes five times as long, which would add 0.1 s to `preflight --quick`.
"""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

_METADATA_FOLDER = re.compile(r"([^-]+)-([^-]+)(?:-py.*)?\.(?:dist|egg)-info")


def parse_version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        release = re.match(r"\d+(\.\d+)*", text)
        return Version(release[0] if release else "0")


def satisfies(version: Version, requirement: Requirement) -> bool:
    """Nightly and NGC builds are pre-releases such as 2.6.0a0, and count as their release."""
    specifier = requirement.specifier
    return specifier.contains(version, prereleases=True) or specifier.contains(version.base_version)


def is_nvidia_library(name: str) -> bool:
    """A wheel of CUDA libraries, which is there to serve torch. NVML's bindings are not one."""
    return name.startswith(("nvidia-", "cuda-")) and not name.startswith("nvidia-ml-py")


@dataclass(frozen=True)
class Package:
    name: str
    version: Version
    metadata: Path  # the .dist-info folder

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def site(self) -> Path:
        return self.metadata.parent

    @cached_property
    def declared(self) -> list[str]:
        """Its requirements, unparsed."""
        header = self._read("METADATA").partition("\n\n")[0]
        return re.findall(r"^Requires-Dist: *(.+)$", header, re.MULTILINE)

    @cached_property
    def files(self) -> dict[str, int | None]:
        """Each file that it installed, relative to `site`, with its size."""
        rows = csv.reader(self._read("RECORD").splitlines())
        return {
            row[0]: int(row[2]) if row[2].isdecimal() else None for row in rows if len(row) == 3
        }

    def _read(self, name: str) -> str:
        try:
            return (self.metadata / name).read_text(encoding="utf-8", errors="replace")
        except OSError:
            return ""


class Packages(Mapping[str, Package]):
    """By normalised name. As on import, the first folder of the path wins."""

    def __init__(self, path: Iterable[Path], markers: Mapping[str, str]):
        self._markers = dict(markers)
        self._found: dict[str, Package] = {}
        for folder in path:
            for entry in sorted(os.listdir(folder)) if folder.is_dir() else ():
                if match := _METADATA_FOLDER.fullmatch(entry):
                    name = canonicalize_name(match[1])
                    self._found.setdefault(
                        name, Package(name, parse_version(match[2]), folder / entry)
                    )

    def __getitem__(self, name: str) -> Package:
        return self._found[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def requirements(self, name: str, extras: Iterable[str] = ()) -> list[Requirement]:
        """What an installed package needs here, with names normalised."""
        return applicable(self[name].declared if name in self else [], self._markers, extras)

    def closure(self, roots: Iterable[Requirement]) -> dict[str, list[Requirement]]:
        """All that these requirements pull in, with every demand made of each package."""
        demands: dict[str, list[Requirement]] = {}
        visited = set()
        pending = list(roots)
        while pending:
            requirement = pending.pop()
            demands.setdefault(requirement.name, []).append(requirement)
            if (key := (requirement.name, frozenset(requirement.extras))) not in visited:
                visited.add(key)
                pending += self.requirements(*key)
        return demands


def applicable(
    declared: Iterable[str], markers: Mapping[str, str], extras: Iterable[str] = ()
) -> list[Requirement]:
    wanted = ("", *extras)
    found = []
    for line in declared:
        # Most lines belong to extras, and are cheaper to pass over than to parse.
        if "extra ==" in line and not any(extra and extra in line for extra in wanted):
            continue
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            continue
        marker = requirement.marker
        if marker is None or any(marker.evaluate({**markers, "extra": extra}) for extra in wanted):
            requirement.name = canonicalize_name(requirement.name)
            found.append(requirement)
    return found
