"""builds.yaml as typed values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from packaging.version import Version

from gpuready.machine.architectures import Architecture
from gpuready.machine.gpu import Pair, pair
from gpuready.machine.torch_build import TorchBuild, label_cuda

_NO_CUDA = {"plain": "cpu", "cuda": {}}
_BLACKWELL = (10, 0)
_NEED_CUDA_12_9 = ((10, 3), (12, 1))  # the B300, and the GB10 of DGX Spark


@dataclass(frozen=True)
class Build:
    """A torch that can be downloaded. For one outside the table, little more than its name."""

    torch: TorchBuild
    plain: bool = True  # also published without its label
    pythons: tuple[Pair, Pair] = ((3, 0), (3, 99))
    glibc: Pair = (0, 0)
    companions: dict[str, str | None] = field(default_factory=dict)  # None: there is no such build

    def __str__(self) -> str:
        return str(self.torch)

    @property
    def version(self) -> Version:
        return Version(self.torch.version.public)

    @classmethod
    def unlisted(cls, version: Version) -> Build:
        return cls(TorchBuild(version, label_cuda(version)))


class Release(NamedTuple):
    """Of another trainer."""

    version: str
    python: str  # the oldest
    module: str  # that imports all that training needs
    needs: list[str]
    extras: dict[str, str]


@cache
def _table() -> dict[str, Any]:
    table: dict[str, Any] = yaml.safe_load(
        Path(__file__).with_name("builds.yaml").read_text(encoding="utf-8")
    )
    return table


@cache
def builds(system: str, arch: str) -> tuple[Build, ...]:
    listed = tuple(
        build
        for release in _table()["releases"]
        for build in _expand(
            release, release.get(arch, _NO_CUDA) if system == "Linux" else _NO_CUDA
        )
    )
    if system != "Darwin":
        return listed
    last = Version(_table()["last_for_intel_macs"])
    return tuple(
        replace(build, torch=TorchBuild(build.version))  # a Mac's wheels have no label
        for build in listed
        if arch == "arm64" or build.version <= last
    )


def is_troubled_on(torch: TorchBuild, gpus: Sequence[Pair]) -> bool:
    """It has code for these GPUs, and is still known to fail on them in part of its work."""
    # 2.7 brings NCCL 2.26.2, which crashes on several RTX 5090s (pytorch/pytorch#152780).
    old_nccl = torch.version.release < (2, 8) and any(gpu >= _BLACKWELL for gpu in gpus)
    # NVRTC and Triton compile for the exact GPU, and those of CUDA 12.8 do not know these.
    old_compiler = (torch.cuda or ()) < (12, 9) and any(gpu in _NEED_CUDA_12_9 for gpu in gpus)
    return old_nccl or old_compiler


def default_cpu_build(system: str = "Linux") -> Version:
    version = Version(_table()["cpu_torch"])
    return Version(version.public) if system == "Darwin" else version


def tested_stack(torch: Version, python: tuple[int, ...]) -> dict[str, str] | None:
    for stack in _table()["stacks"]:
        if torch.release >= pair(stack["torch"]) and python >= pair(stack["python"]):
            return dict(stack["pins"])
    return None


def trainer_release(package: str | None) -> Release | None:
    return Release(**found) if (found := _table()["trainers"].get(package)) else None


def flash_attn_version() -> str:
    return str(_table()["flash_attn"])


def _expand(release: dict[str, Any], platform: dict[str, Any]) -> Iterator[Build]:
    oldest, newest = map(pair, release["python"])
    for number, torchvision in release["versions"].items():
        for label, capabilities in {"cpu": "", **platform["cuda"]}.items():
            version = Version(f"{number}+{label}")
            architectures = tuple(map(Architecture.parse, capabilities.split()))
            yield Build(
                TorchBuild(version, label_cuda(version), architectures),
                plain=label == platform["plain"],
                pythons=(oldest, newest),
                glibc=pair(release.get("newer_glibc", {}).get(label, release.get("glibc", "2.28"))),
                companions={"torchvision": torchvision, "torchaudio": _torchaudio(number, label)},
            )


def _torchaudio(torch: str, label: str) -> str | None:
    last = _table()["last_torchaudio"]
    if Version(torch) < Version(last["version"]):
        return torch
    return str(last["version"]) if label in last["variants"] else None
