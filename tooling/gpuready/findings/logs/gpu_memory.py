"""What the figures in torch's out-of-memory message say: a full, fragmented or shared card."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gpuready.base.console import size
from gpuready.findings.logs.events import Event
from gpuready.findings.logs.log import Log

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
    others_are_ranks: bool = False  # of this same run

    @property
    def code(self) -> str:
        if self.others >= max(_SHARED * self.total, self.wanted - self.free):
            return "run.too-many-ranks" if self.others_are_ranks else "gpu.busy"
        if self.unused >= max(_FRAGMENTED * self.total, self.wanted):
            return "run.fragmented"
        return "run.out-of-memory"

    def describe(self) -> str:
        request = f"{size(self.wanted)} more did not fit"
        held = f"{size(self.others)} of the GPU's {size(self.total)}, and {request}"
        full = f"the GPU is full: {request} in the {size(self.free)} that was free of"
        if self.wanted > self.total:
            full = f"one tensor needs {size(self.wanted)}, and the whole GPU has"
        elif self.wanted <= self.free or size(self.wanted) == size(self.free):
            full = f"the GPU had no piece of {size(self.wanted)} left in its"
        return {
            "gpu.busy": f"other processes hold {held}",
            "run.too-many-ranks": f"several ranks of this run share a GPU: the others hold {held}",
            "run.fragmented": f"GPU memory is fragmented: {request}, although torch holds"
            f" {size(self.unused)} unused",
            "run.out-of-memory": f"{full} {size(self.total)}",
        }[self.code]


def read_gpu_memory(error: Event, logs: Sequence[Log]) -> GpuMemory | None:
    """In the wording of torch 2.1 and later, or of earlier ones."""
    squeezed = "".join(error.text.split())  # so that it matters not where the lines were wrapped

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
    pids = {int(pid) for pid in re.findall(r"Process(\d{1,9})has", squeezed)}

    def held_by(ours: set[int]) -> float:
        return sum(every(*(f"Process {pid} has {{}}" for pid in pids & ours)))

    if not any(log.ranks for log in logs):
        others -= held_by({pid for log in logs for pid in log.actors})
    # In a container the ids differ, but a rank other than the first has no business on GPU 0.
    strayed = bool(error.line.rank) and "GPU0has" in squeezed and bool(pids)
    are_ranks = strayed or held_by({pid for log in logs for pid in log.ranks}) > others / 2
    return GpuMemory(wanted[0], total[0], free[0], sum(unused[:1]), max(others, 0), are_ranks)
