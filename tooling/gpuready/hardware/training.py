"""The parts that train: the preflight, a kill and resume, and predictions against measurements."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gpuready.base.console import size
from gpuready.findings import Finding, failed, not_applicable, passed, skipped, warned
from gpuready.hardware.workspace import SHAPES, STEPS, Output, Shape, Workspace
from gpuready.machine.host import usable_cores
from gpuready.machine.monitor import Monitor
from gpuready.workers.checkpoints import find_checkpoints
from gpuready.workers.messages.monitor import Sample

REPORT_IT = "report this, with the record"
_TOLERANCE, _WORKSPACES = 0.1, 64 * 2**20  # cuBLAS's are allocated as tensors, and not traced


def preflights(workspace: Workspace) -> Iterator[Finding]:
    """Side by side, since their time goes into importing. Each `train` then finds its cached."""
    for shape in SHAPES:
        workspace.write_recipe(shape)

    def preflight(shape: Shape) -> Output:
        return workspace.run(f"preflight {shape.name}", "preflight", *workspace.flags(shape))

    exclusive = any(gpu.compute_mode for gpu in workspace.gpus)
    with ThreadPoolExecutor(1 if exclusive else min(math.ceil(usable_cores()), 4)) as pool:
        for shape, output in zip(SHAPES, pool.map(preflight, SHAPES), strict=True):
            yield output.problem or passed(f"{shape.name}: {output.json['summary']}")


def train(workspace: Workspace, shape: Shape) -> Iterator[Finding]:
    preflight = workspace.outputs.get(f"preflight {shape.name}")
    if preflight is None or preflight.problem:
        yield skipped("its preflight did not pass")
        return
    flags, resumed_from = workspace.flags(shape), 0
    if shape.killed:
        folder = workspace.output_dir(shape)
        module = ("gpuready.hardware.killed", str(folder))
        first = workspace.run(f"kill {shape.name}", "train", *flags, module=module)
        resumed_from = max(find_checkpoints(folder), default=0)
        if not resumed_from:
            yield first.problem or failed("hardware.failed", "no checkpoint was saved", REPORT_IT)
            return
    samples: list[Sample] = []
    with Monitor(0.2, samples.append):
        output = workspace.run(f"train {shape.name}", "train", *flags, *["--resume"] * shape.killed)
    if output.problem:
        yield output.problem
        return
    yield judge_run(_describe(workspace, shape), output.json, resumed_from)
    yield judge_memory(preflight.json, output.json, _most_used(workspace, samples))
    # The preflights that ran side by side timed each other's load.
    alone = workspace.run(f"time {shape.name}", "preflight", "--only", "run.time", *flags)
    tokens = workspace.length(shape) * shape.batch
    yield alone.problem or judge_time(alone.json, output.json, tokens)


def _describe(workspace: Workspace, shape: Shape) -> str:
    words = ["QLoRA" if shape.four_bit else "LoRA", f"{shape.batch} x {workspace.length(shape)}"]
    words += ["checkpointing"] * shape.checkpointing
    return ", ".join(words + ["2 GPUs"] * (workspace.processes(shape) > 1))


def judge_run(name: str, summary: Mapping[str, Any], resumed_from: int) -> Finding:
    steps, losses = zip(*summary["losses"], strict=True)
    detail = f"{name}, {summary['precision']}: loss {losses[0]:.2f} to {losses[-1]:.2f}"
    detail += f", killed and resumed at step {resumed_from}" if resumed_from else ""
    if steps != tuple(range(1, STEPS + 1)):
        return failed("hardware.failed", f"{detail}, but it logged the steps {steps}", REPORT_IT)
    if not losses[-1] < losses[0]:
        return failed("hardware.failed", f"{detail}, so it learnt nothing", REPORT_IT)
    return skipped(f"{detail}, too late to test") if resumed_from == STEPS else passed(detail)


def _most_used(workspace: Workspace, samples: list[Sample]) -> int | None:
    """By the driver's count, which includes the CUDA context, beyond what was in use before."""
    uuid = workspace.gpus[0].uuid if workspace.gpus else None
    own = (gpu["memory_used"] for s in samples for gpu in s["gpus"] if uuid and gpu["uuid"] == uuid)
    used = [amount for amount in own if amount is not None]
    return max(used) - min(used) if used else None


def judge_memory(
    preflight: Mapping[str, Any], summary: Mapping[str, Any], on_device: int | None
) -> Finding:
    if not (memory := preflight.get("memory")):
        return skipped("the preflight predicted no memory")
    tensors, measured = memory["total"] - memory["overhead"], summary["peak_gpu_bytes"]
    whole = summary["peak_ram_bytes"] if measured is None else on_device
    compared = {"tensors": (tensors, measured), "in all": (memory["total"], whole)}
    detail = "memory predicted and measured: " + "; ".join(
        f"{name} {size(predicted)} and {size(found)} ({predicted / found - 1:+.0%})"
        for name, (predicted, found) in compared.items()
        if found
    )
    if measured and abs(measured - tensors) > _TOLERANCE * measured + _WORKSPACES:
        return (failed if measured > tensors else warned)(
            "hardware.mispredicted", detail, REPORT_IT
        )
    # Only a warning, because with room to spare an allocator holds more than it needs.
    if whole and whole > memory["total"]:
        return warned("hardware.mispredicted", detail, REPORT_IT)
    return passed(detail)


def judge_time(preflight: Mapping[str, Any], summary: Mapping[str, Any], tokens: int) -> Finding:
    """`tokens` is of one device's step."""
    estimate, measured = preflight.get("estimate") or {}, summary.get("step_seconds")
    if not measured:
        return skipped("no step was timed")
    if not estimate.get("seconds"):
        pace = f"{measured:.3f} s a step, {tokens / measured:,.0f} tokens a second"
        return not_applicable(f"time is not predicted; measured, {pace}")
    predicted = estimate.get("step_seconds") or estimate["seconds"] / STEPS
    least, most = (predicted * bound / estimate["seconds"] for bound in estimate["range"])
    detail = (
        f"a step, predicted and measured: {predicted:.3f} s ({least:.3f} to {most:.3f}) and"
        f" {measured:.3f} s"
    )
    if least <= measured <= most:
        return passed(detail)
    return warned("hardware.mispredicted", detail, REPORT_IT)
