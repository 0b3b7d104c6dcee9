"""Has the machine the disk and the memory that the run needs?"""

from __future__ import annotations

import math
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpuready.base.commands import short_path
from gpuready.base.console import plural, size
from gpuready.base.files import nearest_existing
from gpuready.checks.framework import CPU_RUN, check
from gpuready.checks.stack import ELSEWHERE
from gpuready.findings import Finding, failed, not_applicable, passed, skipped, warned
from gpuready.machine.host import Host, is_network_volume
from gpuready.plan.run_plan import RunPlan
from gpuready.project import Project
from gpuready.trainers.trainer import Trainer

if TYPE_CHECKING:
    from gpuready.model.files import ModelFiles

_GIB = 2**30
_ENOUGH_SHARED_MEMORY = _GIB  # Docker gives 64 MiB unless told otherwise
_ENOUGH_DISK_FOR_ANY_RUN = 5 * _GIB
_LARGE_DISK = 500 * _GIB  # more than a rented machine usually has
_PYTHON_AND_TORCH = _GIB
_NEAR = 0.9


@check("host.output", title="The output folder holds nothing in the run's way")
def output(plan: RunPlan, trainer: Trainer) -> Finding:
    if plan.hardware.is_elsewhere:
        return ELSEWHERE
    return trainer.judge_output(plan) or not_applicable(f"{trainer.title} takes any folder")


@check("host.device", title="The trainer takes these settings on a CPU")
def device(plan: RunPlan, on_gpu: bool) -> Finding:
    if on_gpu or plan.gpus:
        return not_applicable("the run is on a GPU")
    if not plan.needs_gpu:
        return passed("no setting is known to need a GPU")
    names = [s.key + (" (on by default)" if s.is_default else "") for s in plan.needs_gpu]
    return failed(
        "config.bad-value",
        f"without a GPU, the trainer stops at once for {' and '.join(names)}",
        f"set {' and '.join(f'{s.key}: false' for s in plan.needs_gpu)}, or check with --for-gpu",
        [place for setting in plan.needs_gpu for place in setting.where],
    )


@check("host.shm", title="/dev/shm is large enough")
def shared_memory(host: Host, on_gpu: bool) -> Finding:
    if not on_gpu:
        return CPU_RUN
    if (total := host.shared_memory) is None:
        return not_applicable("this system has no /dev/shm")
    if total < _ENOUGH_SHARED_MEMORY:
        detail = (
            f"/dev/shm has {size(total)}; NCCL and data loaders want {size(_ENOUGH_SHARED_MEMORY)}"
        )
        docker = "start the container with `--shm-size=8g`"
        fix = docker if host.in_container else "run `sudo mount -o remount,size=8G /dev/shm`"
        return warned("host.shm", detail, fix)
    return passed(f"/dev/shm has {size(total)}")


@check("host.disk", title="The disk has room")
def disk_without_config(project: Project) -> Finding:
    free = shutil.disk_usage(project.root).free
    if free < _ENOUGH_DISK_FOR_ANY_RUN:
        detail = (
            f"{size(free)} is free here; even a small run wants {size(_ENOUGH_DISK_FOR_ANY_RUN)}"
        )
        return warned("host.disk", detail, "free some space")
    return _unknown_quota([project.root]) or passed(f"{size(free)} is free here")


def _unknown_quota(folders: Iterable[Path], need: str = "") -> Finding | None:
    """For space that looks sufficient, which on a network volume proves nothing."""
    if volume := next(filter(is_network_volume, folders), None):
        detail = f"{need}{short_path(volume)} is on a network volume, so its quota is unknown"
        return skipped(detail, "compare the volume's size at your provider with `du -sh` of it")
    return None


@check("host.disk", title="The disk has room", after=["model.targets"])
def disk(plan: RunPlan, model: ModelFiles, findings: Sequence[Finding]) -> Finding:
    from gpuready.model.hub import cache_folder
    from gpuready.plan.memory import bytes_written

    shapes, limit = model.weights.shapes, plan.saving.limit
    counted, present = _checkpoints(plan, findings)
    written = counted if counted is not None else limit.value + 1 if limit.value else 1
    for_run = bytes_written(plan, shapes, written, present)
    kept = min(written, limit.value or written)
    what = f"{plural(kept, 'checkpoint')} and the result need"
    is_open = counted is None and not limit.value
    what += " at least" if is_open else ""

    def keeping_fewer(room: float) -> str:
        """The start of a remedy, if a lower limit is enough."""
        for fewer in (2, 1):
            limited = replace(plan, saving=replace(plan.saving, limit=limit.to(fewer)))
            if bytes_written(limited, shapes, written, present) <= min(room, for_run - 1):
                return f"set {limit.key}: {fewer}, or "
        return ""

    if plan.hardware.is_elsewhere:
        total = for_run + sum(model.weights.file_sizes.values())
        detail = f"on that machine the model, {what} {size(total)} of disk"
        if total > _LARGE_DISK and not limit.value and (fewer := keeping_fewer(_LARGE_DISK)):
            return warned("host.disk", detail, f"{fewer}rent that much disk", limit.where)
        return passed(detail, gist=detail)
    needs = {plan.output_dir.value: for_run}
    if model.bytes_to_download:
        needs[cache_folder()] = model.bytes_to_download
    disks: dict[int, Path] = {}
    needed: Counter[int] = Counter()
    for folder, amount in needs.items():
        existing = nearest_existing(folder)
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            return failed(
                "host.disk",
                f"{short_path(folder)} cannot be written",
                "choose another folder, or correct its permissions",
            )
        disks.setdefault(existing.stat().st_dev, existing)
        needed[existing.stat().st_dev] += amount
    device = max(disks, key=lambda device: needed[device] - shutil.disk_usage(disks[device]).free)
    free = shutil.disk_usage(disks[device]).free
    what = f"the download, {what}" if model.bytes_to_download else what
    detail = f"{what} {size(needed[device])}, and {size(free)} is free"
    if needed[device] > _NEAR * free:
        fewer = ""
        if nearest_existing(plan.output_dir.value).stat().st_dev == device:
            fewer = keeping_fewer(_NEAR * free - (needed[device] - for_run))
        fix = f"{fewer}free some space, or move HF_HOME or {plan.output_dir.key} to a larger disk"
        return (failed if needed[device] > free else warned)(
            "host.disk", f"{detail} at {disks[device]}", fix, limit.where if fewer else ()
        )
    if is_open:
        return skipped(f"the number of checkpoints is unknown; {detail}", f"set {limit.key}: 2")
    fits = passed(detail, gist=f"needs {size(needed[device])} of disk, and {size(free)} is free")
    return _unknown_quota(disks.values(), f"{what} {size(needed.total())}; ") or fits


def _checkpoints(plan: RunPlan, findings: Sequence[Finding]) -> tuple[int | None, int]:
    """How many the run will still write, if that is known, and how many it has."""
    from gpuready.checks.steps import counted_steps
    from gpuready.plan.checkpoints import checkpoints_in

    steps = counted_steps(plan, findings)
    epochs = None if plan.schedule.max_steps.value else plan.schedule.epochs.value
    epochs = next((f.figures["epochs"] for f in findings if "epochs" in f.figures), epochs)
    written = plan.saving.written(steps, epochs)
    left = next((f.figures["steps_left"] for f in findings if "steps_left" in f.figures), None)
    if left is None or not (written and steps) or plan.hardware.is_elsewhere:
        return written, 0
    return math.ceil(written * left / steps), len(checkpoints_in(plan.output_dir.value))


@check("host.ram", title="There is enough RAM to load the model")
def memory(plan: RunPlan, model: ModelFiles, host: Host, on_gpu: bool) -> Finding:
    """A floor: for a GPU run, weights pass through memory a tensor at a time."""
    from gpuready.plan.memory import least_for_weights, offloaded_bytes

    weights, total = model.weights, host.memory
    if total is None or not weights.shapes:
        return skipped("the size of the memory or of the model is unknown")
    if plan.hardware.is_elsewhere:
        return ELSEWHERE
    if on_gpu:
        each = 4 * max(map(math.prod, weights.shapes.values()))
    else:
        each = least_for_weights(plan, weights.shapes)
    needed = (_PYTHON_AND_TORCH + each) * plan.hardware.processes
    needed += (offloaded := offloaded_bytes(plan, weights.shapes))
    what = "offloading needs" if offloaded else "loading the model needs"
    detail = f"{what} at least {size(needed)} of {size(total)}"
    if needed > _NEAR * total:
        return (failed if needed > total else warned)(
            "host.ram", detail, "use a larger machine or a smaller model"
        )
    return passed(detail)
