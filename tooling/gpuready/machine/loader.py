"""Which libraries torch would load, asked of the system's own loader, as `ldd` does.

Nothing in the libraries runs. The loader knows about RPATH, LD_LIBRARY_PATH, LD_PRELOAD and its
cache, so builds that keep CUDA outside the wheel need no rules of ours.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpuready.base import process
from gpuready.machine import elf, library_path
from gpuready.machine.interpreter import Interpreter

_TIMEOUT = 30
_NOT_FOUND = re.compile(r"^\t(\S+) => not found", re.MULTILINE)
_COMPLAINT = re.compile(
    r"undefined symbol: \w+|version `[^']+' not found|error while loading shared libraries: .+"
)


@dataclass(frozen=True)
class Trace:
    loaded: dict[str, Path]
    problems: tuple[str, ...]


def trace_torch(
    interpreter: Interpreter,
    wheel_libraries: Mapping[str, Path],
    *,
    bind_symbols: bool = False,
    without: tuple[str, ...] = (),
) -> Trace | None:
    """None where the question cannot be asked, as without glibc.

    `without` leaves entries of LD_LIBRARY_PATH or LD_PRELOAD out, to try a remedy before giving it.
    """
    torch = interpreter.torch
    loader = interpreter.glibc and elf.dynamic_loader(interpreter.executable)
    if not torch or not loader or not (torch / "lib/libtorch.so").exists():
        return None
    folders, preloads = (
        [entry for entry in library_path.entries(variable) if entry not in without]
        for variable in library_path.VARIABLES
    )
    # torch falls back on NVIDIA's wheels anywhere on the Python path.
    folders += sorted({str(path.parent) for path in wheel_libraries.values()})
    cwd = None
    # Newer releases load their own nvJitLink first, after a look at the process's maps.
    if "/proc/self/maps" in (torch / "__init__.py").read_text(encoding="utf-8", errors="replace"):
        own = [path for name, path in wheel_libraries.items() if name.startswith("libnvJitLink")]
        # LD_PRELOAD cannot hold a space, so the path is given from the library's own folder.
        if own and own[0].exists():
            cwd = own[0].parent
            preloads.append(f"./{own[0].name}")
    done = process.run(
        [loader, torch / "lib/libtorch.so"],
        env={
            "LD_TRACE_LOADED_OBJECTS": "1",
            "LD_LIBRARY_PATH": ":".join(folders) or None,
            "LD_PRELOAD": ":".join(preloads) or None,
            "LD_WARN": "1" if bind_symbols else None,
            "LD_BIND_NOW": "1" if bind_symbols else None,
        },
        cwd=cwd,
        timeout=_TIMEOUT,
    )
    return None if done.timed_out else _parse(done, wheel_libraries)


def _parse(done: process.Finished, wheel_libraries: Mapping[str, Path]) -> Trace:
    loaded = {}
    for name, path in re.findall(r"^\t(?:(\S+) => )?(/.*) \(0x", done.stdout, re.MULTILINE):
        # A preloaded file has no name here, and matters only if it stands in for one of torch's.
        soname = name or next(filter(os.path.basename(path).startswith, wheel_libraries), None)
        if soname:
            loaded[soname] = Path(os.path.normpath(path))
    problems = [f"{name} is not found" for name in _NOT_FOUND.findall(done.stdout)]
    problems += _COMPLAINT.findall(done.stdout + done.stderr)
    if done.returncode < 0:
        problems.append(f"the loader {done.ending}")
    return Trace(loaded, tuple(problems))
