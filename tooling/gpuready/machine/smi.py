"""nvidia-smi, for machines where we cannot load NVML ourselves. Answers in NVML's terms."""

from __future__ import annotations

import csv
import os
import re
import shutil

from gpuready.base import process
from gpuready.base.errors import UserError
from gpuready.machine.gpu import Answer, Gpu, pair

_SOURCE = "nvidia-smi"
_WSL_FOLDER = "/usr/lib/wsl/lib"
# Every version knows these. An old binary rejects the whole query over `compute_cap`.
_FIELDS = ("index", "name", "uuid", "driver_version", "memory.total", "memory.used")
_BAD_ARGUMENT, _NO_DEVICES, _LIBRARY_MISSING, _CORRUPT_INFOROM = 2, 6, 12, 14
_NVML_ERROR_FOR_TEXT = {
    "version mismatch": 18,
    "couldn't communicate": 9,
    "blocked by the operating system": 17,
    "Insufficient Permissions": 4,
    "GPU is lost": 15,
    "Unknown Error": 999,
}


def ask(timeout: float) -> Answer:
    program = shutil.which(_SOURCE, path=os.pathsep.join([*os.get_exec_path(), _WSL_FOLDER]))
    if program is None:
        return Answer(_SOURCE, "absent")
    try:
        done = _query(program, (*_FIELDS, "compute_cap", "memory.free"), timeout)
        if done.returncode == _BAD_ARGUMENT:
            done = _query(program, _FIELDS, timeout)
    except UserError:
        return Answer(_SOURCE, "absent")
    return _interpret(done)


def _query(program: str, fields: tuple[str, ...], timeout: float) -> process.Finished:
    query = f"--query-gpu={','.join(fields)}"
    return process.run([program, query, "--format=csv,noheader,nounits"], timeout=timeout)


def _interpret(done: process.Finished) -> Answer:
    if done.timed_out:
        return Answer(_SOURCE, "hung")
    if done.returncode in (0, _NO_DEVICES, _CORRUPT_INFOROM):
        table = csv.reader(done.stdout.splitlines(), skipinitialspace=True)
        rows = [row for row in table if len(row) >= len(_FIELDS) and row[0].isdecimal()]
        version = rows[0][3] if rows else None
        return Answer(_SOURCE, "ok", version=version, gpus=tuple(map(_gpu, rows)))
    for text, code in _NVML_ERROR_FOR_TEXT.items():
        if text in done.stdout + done.stderr:
            return Answer(_SOURCE, "error", code)
    return Answer(_SOURCE, "absent" if done.returncode == _LIBRARY_MISSING else "crashed")


def _gpu(row: list[str]) -> Gpu:
    capability, free_cell = (*row[len(_FIELDS) :], "", "")[:2]
    total, used, free = (int(c) << 20 if c.isdecimal() else None for c in (*row[4:6], free_cell))
    reserved = 0 if total is None or used is None or free is None else max(total - used - free, 0)
    known = pair(capability) if re.fullmatch(r"\d+\.\d+", capability) else None
    return Gpu(int(row[0]), row[1], row[2], known, total, used, reserved=reserved)
