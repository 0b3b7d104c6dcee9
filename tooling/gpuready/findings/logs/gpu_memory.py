"""What the figures in torch's out-of-memory message say: a full, fragmented or shared card."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gpuready.base.console import size

_SIZE = r"(\d{1,9}(?:\.\d{1,4})?)(bytes|[KMG]iB)"
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_CONTEXT = 2**30  # roughly what a process holds beside torch's allocator
_SHARED = 0.2  # of the card
_FRAGMENTED = 0.05  # Less than this lies unused on any full card.


@dataclass(frozen=True)
class GpuMemory:
    wanted: float
    total: float
    free: float
    unused: float  # reserved by torch, and holding no tensor
    others: float

    @property
    def code(self) -> str:
        if self.others >= max(_SHARED * self.total, self.wanted - self.free):
            return "gpu.busy"
        if self.unused >= max(_FRAGMENTED * self.total, self.wanted):
            return "run.fragmented"
        return "run.out-of-memory"

    def describe(self) -> str:
        request = f"{size(self.wanted)} more did not fit"
        return {
            "gpu.busy": f"other processes hold {size(self.others)} of the GPU's"
            f" {size(self.total)}, and {request}",
            "run.fragmented": f"GPU memory is fragmented: {request}, although torch holds"
            f" {size(self.unused)} unused",
            "run.out-of-memory": f"the GPU is full: {request} in the {size(self.free)} that was"
            f" free of {size(self.total)}",
        }[self.code]


def read_gpu_memory(message: str) -> GpuMemory | None:
    """In the wording of torch 2.1 and later, or of earlier ones."""
    squeezed = "".join(message.split())  # so that it matters not where the lines were wrapped

    def every(*patterns: str) -> list[float]:
        found = (re.findall(p.replace(" ", "").format(_SIZE), squeezed) for p in patterns)
        return [float(number) * _UNITS[unit] for pairs in found for number, unit in pairs]

    wanted = every("Tried to allocate {}")
    total = every("total capaci?ty of {}", ";{} total capacity")
    free = every("of which {} is free", ";{} free")
    allocated = every("memory {} is allocated by PyTorch", ";{} already allocated")
    if not (wanted and total and free and allocated):
        return None
    unused = every("and {} is reserved by PyTorch") or [
        reserved - allocated[0] for reserved in every(";{} reserved in total")
    ]
    reserved = allocated[0] + sum(unused[:1])
    # In a container this process goes by its id on the host, and is listed as if it were another.
    listed = [held for held in every(r"\d has {} memory in use") if held >= 0.99 * reserved]
    own = every("this process has {}") or [
        held for held in listed if held < reserved + 4 * _CONTEXT
    ]
    others = total[0] - free[0] - min(own, default=reserved + _CONTEXT)
    return GpuMemory(wanted[0], total[0], free[0], sum(unused[:1]), max(others, 0))
