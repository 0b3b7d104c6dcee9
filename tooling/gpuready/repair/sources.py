"""Where a build can be had, in the order that we try."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass

from gpuready.catalog.builds import Build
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
    def __init__(self, pip: Pip):
        self._pip = pip
        self._listings: dict[tuple[str, str | None], list[str]] = {}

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
        # A companion's plain wheel may suit another variant too, and is judged once unpacked.
        if (build.plain or name != "torch") and version in self._listing(name, None):
            yield Offer(f"{name}==={version}")

    def _listing(self, name: str, index: str | None) -> list[str]:
        if (name, index) not in self._listings:
            self._listings[name, index] = self._pip.versions(name, index)
        return self._listings[name, index]
