"""What `watch` saw of the run's GPUs."""

from __future__ import annotations

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from gpuready.base.console import size
from gpuready.findings import Finding, warned
from gpuready.findings.codes import CODES
from gpuready.findings.xid import look_up
from gpuready.machine.gpu import slowdowns
from gpuready.workers.messages.monitor import GpuSample, Sample

_SLOWED = 0.1  # of the samples. One alone can be a change of clock.
_RECENT = 100
_STALE_SECONDS = 60


@dataclass
class _Gpu:
    samples: int = 0
    uses: int = 0  # the samples that gave a utilization
    idle: float = 0
    memory: int = 0
    degrees: int | None = None
    slowed: Counter[str] = field(default_factory=Counter)
    recent: deque[GpuSample] = field(default_factory=lambda: deque(maxlen=_RECENT))


class GpuHistory:
    def __init__(self, note: Callable[[str], None]):
        self._note_once, self._lock = cache(note), threading.Lock()
        self._gpus: dict[int, _Gpu] = {}
        self._lost_before: set[int] | None = None
        self._sampled_at = time.monotonic()

    def add(self, sample: Sample) -> None:
        self._sampled_at = time.monotonic()
        if self._lost_before is None:
            self._lost_before = {gpu["index"] for gpu in sample["gpus"] if gpu["lost"]}
        with self._lock:
            for gpu in sample["gpus"]:
                if _is_visible(gpu) and gpu["index"] not in self._lost_before:
                    self._add(self._gpus.setdefault(gpu["index"], _Gpu()), gpu)

    def _add(self, history: _Gpu, gpu: GpuSample) -> None:
        history.samples += 1
        history.recent.append(gpu)
        if gpu["utilization"] is not None:
            history.uses += 1
            history.idle += 1 - gpu["utilization"] / 100
        history.memory = max(history.memory, gpu["memory_used"] or 0)
        history.degrees = max(history.degrees or 0, gpu["temperature"] or 0) or None
        history.slowed.update(slowdowns(gpu["clock_reasons"]))
        events = [f"reported {look_up(number)}" for number in gpu["xids"] or ()]
        for event in (*events, *["no longer answers: the GPU is lost"] * gpu["lost"]):
            self._note_once(f"GPU {gpu['index']} {event}")

    def take_recent(self) -> list[list[GpuSample]]:
        """Each GPU's samples since the last call, and the one before them."""
        if time.monotonic() - self._sampled_at > _STALE_SECONDS:
            return []  # the driver hangs, and its last busy sample would count as work for ever
        with self._lock:
            taken = [list(gpu.recent) for gpu in self._gpus.values()]
            for gpu in self._gpus.values():
                gpu.recent = deque([gpu.recent[-1]], maxlen=_RECENT)
        return taken

    @property
    def idle_share(self) -> float | None:
        uses = sum(gpu.uses for gpu in self._gpus.values())
        return sum(gpu.idle for gpu in self._gpus.values()) / uses if uses else None

    def to_json(self) -> dict[str, Any]:
        gpus = self._gpus.values()
        return {
            "peak_gpu_memory_bytes": max((gpu.memory for gpu in gpus), default=None),
            "peak_temperature": max((gpu.degrees or 0 for gpu in gpus), default=0) or None,
            "gpu_idle_share": self.idle_share,
        }

    def describe(self) -> str:
        if not self._gpus:
            return "No GPU was seen."
        figures = self.to_json()
        text = f"Peak GPU memory {size(figures['peak_gpu_memory_bytes'])}"
        text += f", at up to {figures['peak_temperature']} C" if figures["peak_temperature"] else ""
        idle = self.idle_share
        return text + ("." if idle is None else f"; the GPUs sat idle {idle:.0%} of the time.")

    def warnings(self) -> list[Finding]:
        slowed = [
            f"GPU {index} had a {reason} {count / gpu.samples:.0%} of the time"
            for index, gpu in self._gpus.items()
            for reason, count in gpu.slowed.items()
            if count > max(1, _SLOWED * gpu.samples)
        ]
        code = "gpu.throttled"
        return [warned(code, "; ".join(slowed), CODES[code].remedy)] if slowed else []


def _is_visible(gpu: GpuSample) -> bool:
    """Another run's GPU is no concern of this one."""
    if (mask := os.environ.get("CUDA_VISIBLE_DEVICES")) is None or "MIG-" in mask:
        return True
    names = filter(None, map(str.strip, mask.split(",")))
    return any(name == str(gpu["index"]) or (gpu["uuid"] or "").startswith(name) for name in names)
