"""Can the host keep its GPUs fed, and save their work?"""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from dataclasses import replace

from gpuready.base.commands import short_path
from gpuready.base.console import size
from gpuready.checks.framework import check
from gpuready.facts import Facts
from gpuready.findings import Finding, passed, skipped, warned
from gpuready.machine.host import usable_cores

_BLOCK, _BLOCKS, _WRITE_SECONDS = 64 * 2**20, 8, 2
_SLOW_DISK = 50  # MB/s, at which a 7B model takes five minutes to save
_CORES_FOR_EACH = 2  # Vast.ai's minimum
_RAM_SHARE = 0.5  # of the GPUs' memory; Vast.ai asks for 95%, which many sound machines lack


@check("host.disk-speed", title="The disk writes fast enough")
def disk_speed(facts: Facts) -> Finding:
    folder = facts.project.root
    if shutil.disk_usage(folder).free < 4 * _BLOCKS * _BLOCK:
        return skipped(f"{short_path(folder)} has too little room to time a write")
    block, written = os.urandom(_BLOCK), 0  # random, since some filesystems compress
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            start = time.perf_counter()
            while written < _BLOCKS * _BLOCK and time.perf_counter() - start < _WRITE_SECONDS:
                written += file.write(block)
                file.flush()
                os.fsync(file.fileno())
            speed = written / (time.perf_counter() - start) / 1e6
    except OSError as error:
        return skipped(f"cannot write in {short_path(folder)}: {error.strerror}")
    detail = f"this folder's disk writes {speed:.0f} MB/s"
    slow = warned("host.slow", detail, "keep the model cache and the run on a local SSD")
    return replace(slow if speed < _SLOW_DISK else passed(detail), figures={"disk_write": speed})


@check("host.cores", title="There are enough cores for each GPU")
def cores(facts: Facts) -> Finding:
    total, gpus = usable_cores(), len(facts.gpus)
    detail = f"{total:.3g} cores" + (f", {total / gpus:.3g} for each GPU" if gpus else "")
    if total < _CORES_FOR_EACH * gpus:
        return warned("host.slow", detail, f"ask for {_CORES_FOR_EACH} or more for each GPU")
    return passed(detail)


@check("host.ram", title="There is enough RAM for each GPU")
def memory(facts: Facts) -> Finding:
    if (total := facts.host.memory) is None:
        return skipped("this system does not say how much RAM it has")
    gpus, theirs = len(facts.gpus), sum(gpu.total or 0 for gpu in facts.gpus)
    detail = f"{size(total)} of RAM" + (f", {size(total / gpus)} for each GPU" if gpus else "")
    if total < _RAM_SHARE * theirs:
        detail += f", which is little beside their {size(theirs)} for merging or offloading a model"
        return warned("host.ram", detail, "ask for a machine with as much RAM as GPU memory")
    return passed(detail)


CHECKS = (disk_speed, cores, memory)
