"""One GPU, and one source's answer about all of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Pair = tuple[int, int]  # a compute capability or a CUDA version: (major, minor)


def pair(text: str) -> Pair:
    major, _, rest = text.partition(".")
    return int(major), int(rest.partition(".")[0] or 0)


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    uuid: str | None = None
    capability: Pair | None = None
    total: int | None = None  # bytes
    used: int | None = None
    compute_mode: int = 0
    pids: tuple[int, ...] = ()
    mig: bool = False
    lost: bool = False
    memory_fault: str | None = None
    slowed: bool = False

    @property
    def free(self) -> int | None:
        return None if self.total is None else self.total - (self.used or 0)

    @property
    def label(self) -> str:
        return f"GPU {self.index} ({self.name})"


@dataclass(frozen=True)
class Answer:
    source: str
    state: Literal["ok", "error", "absent", "hung", "crashed"]
    error: int = 0  # NVML's code or CUDA's
    version: str | None = None  # the driver's from NVML; CUDA's from libcuda
    gpus: tuple[Gpu, ...] = ()
    path: str | None = None
