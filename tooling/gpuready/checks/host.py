"""Has the machine the disk and the memory that the run needs?"""

from __future__ import annotations

import math
import os
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from gpuready.base.commands import short_path
from gpuready.base.console import size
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
_PYTHON_AND_TORCH = _GIB
_NEAR = 0.9


@check("host.output", title="The output folder holds nothing in the run's way")
def output(plan: RunPlan, trainer: Trainer) -> Finding:
    if plan.hardware.is_elsewhere:
        return ELSEWHERE
    return trainer.judge_output(plan) or not_applicable(f"{trainer.title} takes any folder")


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
def disk(plan: RunPlan, model: ModelFiles) -> Finding:
    from gpuready.model.hub import cache_folder
    from gpuready.plan.memory import bytes_written

    if plan.hardware.is_elsewhere:
        return ELSEWHERE
    needs = {plan.output_dir.value: bytes_written(plan, model.weights.shapes)}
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
    what = "the download and checkpoints need" if model.bytes_to_download else "checkpoints need"
    detail = f"{what} {size(needed[device])}, and {size(free)} is free"
    if needed[device] > _NEAR * free:
        fix = f"free some space, or move HF_HOME or {plan.output_dir.key} to a larger disk"
        return (failed if needed[device] > free else warned)(
            "host.disk", f"{detail} at {disks[device]}", fix
        )
    fits = passed(detail, gist=f"needs {size(needed[device])} of disk, and {size(free)} is free")
    return _unknown_quota(disks.values(), f"{what} {size(needed.total())}; ") or fits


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
