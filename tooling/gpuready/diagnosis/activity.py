"""Whether a silent run is working. Every doubt counts as work, since a stall may end the run."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

import psutil

from gpuready.workers.messages.monitor import GpuSample

# A second's worth. Loggers and watchdogs stay below these while the run itself hangs.
_CPU_SECONDS, _READ_BYTES, _WRITTEN_BYTES, _NETWORK_BYTES = 0.1, 64 << 10, 8 << 10, 16 << 10
_MEMORY_CHANGE = 8 << 20
_IDLE, _PINNED = 5, 99  # percent of the time in which a kernel runs
_WORKING_POWER, _POWER_CHANGE = 0.5, 0.03  # as shares of the limit


class _Usage(NamedTuple):
    cpu: float = 0
    read: int = 0
    written: int = 0
    memory: int = 0


class Activity:
    def __init__(self) -> None:
        self._time, self._traffic = time.monotonic(), _traffic()
        self._usage: dict[psutil.Process, _Usage] = {}
        self.spinning = False  # whether a GPU was fully busy, if only with waiting

    def worked(
        self,
        processes: Sequence[psutil.Process],
        gpus: Sequence[Sequence[GpuSample]],
        pollers: Collection[psutil.Process] = (),
    ) -> bool:
        """Since the last call. `gpus` holds each one's samples from that time.

        Of the `pollers` among the processes, only writing counts.
        """
        before, then, traffic = self._usage, self._time, self._traffic
        self._time, self._traffic = time.monotonic(), _traffic()
        self._usage = _usage(processes, pollers)
        seconds = self._time - then
        changes = [
            [abs(new - old) for new, old in zip(usage, before.get(process, _Usage()), strict=True)]
            for process, usage in self._usage.items()
        ]
        cpu, read, written, memory = map(sum, zip(*changes, _Usage(), strict=True))
        # A rank that waits in a collective keeps both its GPU and a core fully busy.
        self.spinning = any(
            (samples[-1]["utilization"] or 0) >= _PINNED for samples in gpus if samples
        )
        return (
            any(map(_computes, gpus))
            or (cpu >= _CPU_SECONDS * seconds and not self.spinning)
            or memory >= _MEMORY_CHANGE
            or read >= _READ_BYTES * seconds
            or written >= _WRITTEN_BYTES * seconds
            # Traffic is counted only for the whole machine.
            or (self._traffic - traffic >= _NETWORK_BYTES * seconds and self._is_connected())
        )

    def _is_connected(self) -> bool:
        for process in self._usage:
            with contextlib.suppress(psutil.Error):
                if process.net_connections("inet"):
                    return True
        return False


def _usage(
    processes: Sequence[psutil.Process], pollers: Collection[psutil.Process]
) -> dict[psutil.Process, _Usage]:
    usage = {}
    for process in processes:
        with contextlib.suppress(psutil.Error), process.oneshot():
            cpu, memory = sum(process.cpu_times()[:4]), process.memory_info().rss
            used = _Usage(cpu, *_transferred(process), memory)
            usage[process] = _Usage(written=used.written) if process in pollers else used
    return usage


def _computes(samples: Sequence[GpuSample]) -> bool:
    """A hung collective shows 100% use too, but at a low and steady power."""
    uses = [sample["utilization"] or 0 for sample in samples]
    if max(uses, default=0) < _IDLE:
        return False
    if min(uses) < _PINNED or len({sample["memory_used"] for sample in samples}) > 1:
        return True
    shares = [s["power"] / s["power_limit"] for s in samples if s["power"] and s["power_limit"]]
    return bool(shares) and (
        max(shares) >= _WORKING_POWER or max(shares) - min(shares) >= _POWER_CHANGE
    )


def _transferred(process: psutil.Process) -> tuple[int, int]:
    try:
        counters = process.io_counters()
    except (psutil.Error, AttributeError, OSError, ValueError):  # not every system counts them
        return 0, 0
    # `chars` includes what stays in the page cache, and network file systems.
    read, written = (getattr(counters, f"{way}_chars", 0) for way in ("read", "write"))
    return max(read, counters.read_bytes), max(written, counters.write_bytes)


def _traffic() -> int:
    with contextlib.suppress(OSError):
        if counters := psutil.net_io_counters():
            return int(counters.bytes_sent + counters.bytes_recv)
    return 0
