"""The flags that say what is to be judged, and how."""

from __future__ import annotations

from dataclasses import dataclass

from gpuready.machine.gpu import Gpu
from gpuready.plan.cluster import Cluster


@dataclass(frozen=True, kw_only=True)
class Options:
    python: str | None = None
    device: str = "cuda"
    quick: bool = False
    only: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    strict: bool = False
    prefer_own_python: bool = False
    for_gpu: Gpu | None = None  # judge the recipe for this card, and the rest on this CPU
    gpu_count: int | None = None  # of that card, if a number was given
    cluster: Cluster | None = None
    max_steps: int | None = None
    resume: bool = False
    price: float | None = None  # dollars an hour, for all that the run uses
    prices: str | None = None  # a file or URL in the form of SkyPilot's catalog
    estimates_time: bool = True
    uncontained: bool = False  # run the user's command even where the kernel cannot confine it
    every_gpu: bool = False  # judge them all, and not only those that the run will use

    @property
    def cards(self) -> str:
        """As --for-gpu names them."""
        assert self.for_gpu is not None
        return (f"{self.gpu_count}x " if self.gpu_count else "") + self.for_gpu.name

    @property
    def run_flags(self) -> tuple[str, ...]:
        """Those that make another command judge or start the same run."""
        if self.for_gpu:
            flags: tuple[str, ...] = ("--for-gpu", self.cards)
        else:
            flags = () if self.device == "cuda" else ("--device", "cpu")
        flags += tuple(self.cluster.flags) if self.cluster else ()
        flags += ("--uncontained",) if self.uncontained else ()
        return flags + (("--ignore", ",".join(self.ignore)) if self.ignore else ())
