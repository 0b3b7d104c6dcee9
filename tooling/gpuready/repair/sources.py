"""Where a build can be had, in the order that we try."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from gpuready.catalog.builds import Build
from gpuready.machine.companions import loads_beside
from gpuready.repair.choice import Machine
from gpuready.repair.pip import Pip

INDEX_VARIABLE = "GPUREADY_TORCH_INDEX"
PYTORCH_INDEX = "https://download.pytorch.org/whl"


@dataclass(frozen=True)
class Offer:
    requirement: str
    index: str | None = None  # None for pip's configured sources


def index_for(build: Build) -> str | None:
    base = os.environ.get(INDEX_VARIABLE) or PYTORCH_INDEX
    label = build.torch.version.local
    return f"{base.rstrip('/')}/{label}" if label and base.lower() != "none" else None


class Sources:
    def __init__(self, pip: Pip, machine: Machine):
        self._listing, self._machine = cache(pip.versions), machine

    def offers(
        self, name: str, version: str, build: Build, *, use_index: bool = True
    ) -> Iterator[Offer]:
        """torch or a companion in this build's variant. An index is asked only when its turn comes.

        `===` matters: with `==`, any variant of the version would do.
        """
        label = build.torch.version.local
        labelled = f"{version}+{label}"
        if label and labelled in self._listing(name, None):
            yield Offer(f"{name}==={labelled}")
        if use_index and (index := index_for(build)):
            # Some Arm wheels there have no label.
            for candidate in (labelled, version):
                if candidate in self._listing(name, index):
                    yield Offer(f"{name}==={candidate}", index)
                    break
        if self._plain_suits(name, version, build) and version in self._listing(name, None):
            yield Offer(f"{name}==={version}")

    def lacking(self, build: Build, companions: Iterable[str]) -> list[str]:
        """Those of the companions that no source lists in a variant that loads beside the build."""
        versions = {name: build.companions.get(name) for name in companions}
        return [n for n, v in versions.items() if v and not any(self.offers(n, v, build))]

    def _plain_suits(self, name: str, version: str, build: Build) -> bool:
        """A companion's plain wheel has the variant of the plain torch that it came out with."""
        if name == "torch":
            return build.plain
        plain = (b for b in self._machine.builds if b.plain and b.companions.get(name) == version)
        first = next(plain, None)
        return first is None or loads_beside(name, first.torch.cuda, build.torch)
