"""Running the steps on all devices at once, while the driver's readings are taken."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from gpuready.base.console import plural, say
from gpuready.facts import Facts
from gpuready.machine.driver import timeout as driver_timeout
from gpuready.machine.gpu import Gpu
from gpuready.machine.host import usable_cores
from gpuready.machine.monitor import Monitor
from gpuready.machine.proofs import WORKER_TIMEOUT
from gpuready.workers import client
from gpuready.workers.messages.gpu_check import GPU_CHECK, GpuCheckRequest, StepResult
from gpuready.workers.messages.monitor import GpuSample, Sample

# Each step, and what is true when it passes.
STEPS = {
    "versions": "torch starts on the device",
    "matmul": "A float32 matmul is right",
    "reduction": "A large sum is right",
    "memory": "torch counts the memory that it allocates",
    "gradients": "Gradients are right",
    "fp16": "An fp16 matmul is right",
    "bf16": "A bf16 matmul is right",
    "attention": "Attention and its gradients are right",
    "convolution": "A convolution is right",
    "nf4": "A 4-bit layer is right",
    "vram": "The free memory holds what is written to it",
    "flops": "Matmuls under load are right, and repeat exactly",
    "bandwidth": "Timed copies within the memory are right",
    "host-copy": "Copies to and from the host are right and fast",
}
_LINK_TIMEOUT = 150
_INTERVAL, _MOST_SAMPLES = 0.5, 5000
_IN_USE = 20  # percent
Reply = client.Reply[StepResult]


@dataclass(frozen=True)
class Device:
    """What was seen of one GPU, or of the CPU."""

    gpu: Gpu | None
    reply: Reply
    samples: Sequence[tuple[float, GpuSample]] = ()
    shared: bool = False  # someone else was using it before we began

    @property
    def label(self) -> str:
        return self.gpu.label if self.gpu else "the CPU"

    @property
    def figures(self) -> dict[str, float]:
        return {k: v for answer in self.reply.answers for k, v in answer["figures"].items()}

    @property
    def under_load(self) -> list[GpuSample]:
        began, ended = self.figures.get("load_began", 0), self.figures.get("load_ended", 0)
        return [sample for time, sample in self.samples if began <= time <= ended]


@dataclass(frozen=True)
class Measurements:
    devices: Sequence[Device]
    links: dict[str, list[Reply]] = field(default_factory=dict)  # by step, from each process


def measure(facts: Facts, seconds: float) -> Measurements:
    if not facts.on_gpu:
        say("Testing the CPU...")
        return Measurements([Device(None, run_together(facts, [*STEPS], 1, seconds)[0])])
    gpus, count = facts.gpus, len(facts.gpus)
    say(f"Testing {plural(count, 'GPU')}, with {seconds:g} seconds of load...")
    samples: list[Sample] = []
    with Monitor(max(_INTERVAL, seconds / _MOST_SAMPLES), samples.append) as monitor:
        monitor.wait_for_sample(driver_timeout())
        shared = [_is_in_use(gpu, samples[:1]) for gpu in gpus]
        # A GPU whose memory is the host's must leave some to the host.
        sparing = [busy or gpu.integrated for gpu, busy in zip(gpus, shared, strict=True)]
        replies = run_together(facts, [*STEPS], count, seconds, sparing)
        links = {}
        if count > 1 and not any(gpu.mig for gpu in gpus) and not any(r.problem for r in replies):
            say("Testing the links between them...")
            links = measure_links(facts, count)
        monitor.wait_for_sample(driver_timeout())  # for an Xid at the very end
    devices = [
        Device(gpu, reply, _samples_of(gpu, samples), busy)
        for gpu, reply, busy in zip(gpus, replies, shared, strict=True)
    ]
    return Measurements(devices, links)


def measure_links(facts: Facts, count: int) -> dict[str, list[Reply]]:
    """In new processes with a short limit, because a bad link usually hangs."""
    return {
        step: run_together(facts, [step], count, processes=processes, timeout=_LINK_TIMEOUT)
        for step, processes in (("peer-copy", 1), ("all-reduce", count))
    }


def run_together(
    facts: Facts,
    steps: list[str],
    count: int,
    seconds: float = 0,
    sparing: Sequence[bool] = (),
    *,
    processes: int | None = None,
    timeout: float = WORKER_TIMEOUT,
) -> list[Reply]:
    """A process for each device, because one CUDA error spoils every later call."""
    python, variables = facts.interpreter.executable, dict(facts.hardware.variables)
    if facts.on_gpu:  # or each would start a thread for every core of the host
        variables["OMP_NUM_THREADS"] = str(min(max(int(usable_cores() / count), 1), 8))

    def run(index: int, folder: str) -> Reply:
        request: GpuCheckRequest = {
            "device": facts.options.device,
            "index": index,
            "steps": steps,
            "seconds": seconds,
            "count": count,
            "folder": folder,
            "shared": bool(sparing and sparing[index]),
        }
        try:
            return client.call(python, GPU_CHECK, request, timeout=timeout + seconds, env=variables)
        finally:
            with contextlib.suppress(OSError):
                Path(folder, f"ended-{index}").touch()

    # On Ctrl-C the folder goes first, which ends the workers that the pool then waits for.
    with (
        ThreadPoolExecutor(count) as pool,
        tempfile.TemporaryDirectory(prefix="gpuready-", ignore_cleanup_errors=True) as folder,
    ):
        running = [pool.submit(run, index, folder) for index in range(processes or count)]
        return [process.result() for process in running]


def _samples_of(gpu: Gpu, samples: Sequence[Sample]) -> list[tuple[float, GpuSample]]:
    return [(s["time"], own) for s in samples for own in s["gpus"] if own["uuid"] == gpu.uuid]


def _is_in_use(gpu: Gpu, samples: Sequence[Sample]) -> bool:
    working = any((own["utilization"] or 0) >= _IN_USE for _, own in _samples_of(gpu, samples))
    return working or bool(gpu.pids) or (gpu.used or 0) > (gpu.total or 0) / 4
