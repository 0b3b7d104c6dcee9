"""The parts that train: the preflight, a kill and resume, and predictions against measurements."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from gpuready.base.console import plural, size
from gpuready.findings import Finding, failed, not_applicable, passed, skipped, warned
from gpuready.hardware.shapes import STEPS, Shape, write_run
from gpuready.hardware.workspace import REPORT_IT, Workspace
from gpuready.machine.driver import timeout as driver_timeout
from gpuready.machine.monitor import Monitor
from gpuready.workers.checkpoints import find_checkpoints
from gpuready.workers.messages.monitor import Sample

_TOLERANCE, _WORKSPACES = 0.1, 64 * 2**20  # cuBLAS's are allocated as tensors, and not traced


def train(workspace: Workspace, shape: Shape) -> Iterator[Finding]:
    on_gpu, folder = workspace.device == "cuda", shape.output(workspace)
    if shape.fp16 and not on_gpu:
        yield not_applicable("a run on the CPU is always in float32")
        return
    flags, resumed_from = write_run(workspace, shape), 0
    preflight = workspace.gpuready("preflight", *flags)  # each `train` then finds it cached
    yield preflight.problem or passed(preflight.json["summary"])
    if preflight.problem and not preflight.is_unproven:
        return
    if shape.killed:
        killed = [sys.executable, "-m", "gpuready.hardware.killed", str(folder)]
        first = workspace.run("killed train", [*killed, "train", "--json", *flags])
        resumed_from = max(find_checkpoints(folder), default=0)
        if not resumed_from:
            yield first.problem or failed("hardware.failed", "no checkpoint was saved", REPORT_IT)
            return
    samples: list[Sample] = []
    with Monitor(0.1, samples.append) as monitor:
        monitor.wait_for_sample(driver_timeout())  # of the memory in use before
        output = workspace.gpuready("train", *["--resume"] * shape.killed, *flags)
    if output.problem:
        yield output.problem
        return
    summary = json.loads((folder / "summary.json").read_bytes())
    yield judge_run(_describe(workspace, shape), summary, resumed_from)
    yield judge_memory(preflight.json, summary, _most_used(workspace, samples))
    yield judge_time(preflight.json, summary, shape.length(workspace) * shape.batch)
    if shape.paged:
        yield judge_paging(summary) if on_gpu else not_applicable("a CPU pages nothing")


def _describe(workspace: Workspace, shape: Shape) -> str:
    words = ["QLoRA" if shape.four_bit else "LoRA", f"{shape.batch} x {shape.length(workspace)}"]
    words += ["checkpointing"] * shape.checkpointing + ["FSDP"] * shape.sharded
    return ", ".join([*words, plural(shape.processes(workspace), "rank")])


def judge_paging(summary: Mapping[str, Any]) -> Finding:
    """The card is never filled to make the driver evict those pages, since that can hang it."""
    if paged := summary["paged_bytes"]:
        return passed(f"{size(paged)} of the optimizer's state is in paged memory")
    return failed("hardware.failed", "none of the optimizer's state is in paged memory", REPORT_IT)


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
    if not measured and not whole:
        return skipped("no memory was measured")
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
        return skipped(f"time is not predicted; measured, {pace}")
    predicted = estimate.get("step_seconds") or estimate["seconds"] / STEPS
    least, most = (predicted * bound / estimate["seconds"] for bound in estimate["range"])
    detail = (
        f"a step, predicted and measured: {predicted:.3f} s ({least:.3f} to {most:.3f}) and"
        f" {measured:.3f} s"
    )
    if least <= measured <= most:
        return passed(detail)
    return warned("hardware.mispredicted", detail, REPORT_IT)
