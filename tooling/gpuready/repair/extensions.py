"""Compiled extensions, such as flash-attn's, which a change of torch can break."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from pathlib import Path

from gpuready.base import process
from gpuready.base.system import read_at
from gpuready.machine import elf
from gpuready.machine.environment import Environment
from gpuready.machine.interpreter import Interpreter
from gpuready.machine.packages import Package, is_nvidia_library

_MATCHED_TO_TORCH = ("torch", "torchvision", "torchaudio", "triton")  # by the plan itself
# Others may not be published as source, or not under their own name.
_BUILD_FROM_SOURCE = ("flash-attn", "deepspeed", "mamba-ssm", "causal-conv1d", "xformers")
# Each in a process of its own, because a library can crash as it loads.
_LOAD_EACH = """
import ctypes, os, sys, torch
for path in sys.argv[1:]:
    if not os.fork():
        try:
            ctypes.CDLL(path)
            print(path, flush=True)
        finally:
            os._exit(0)
    os.wait()
"""


def find_extensions(environment: Environment) -> dict[Path, Package]:
    """Each library that is linked against torch, with its package."""
    return {
        package.site / name: package
        for package in environment.packages.values()
        if package.name not in _MATCHED_TO_TORCH and not is_nvidia_library(package.name)
        for name in package.files
        if name.endswith(".so") and _links_torch(package.site / name)
    }


def _links_torch(path: Path) -> bool:
    names = b""
    with contextlib.suppress(OSError), path.open("rb") as file:
        offset, size = elf.find_section(file.fileno(), b".dynstr") or (0, 0)
        names = read_at(file.fileno(), size, offset)
    return b"\0libtorch" in names or b"\0libc10" in names


def loadable(python: Interpreter, files: Collection[Path]) -> set[Path]:
    if not files:
        return set()
    done = process.run([python.executable, "-c", _LOAD_EACH, *files], cwd=python.site, timeout=600)
    return {*files} & {*map(Path, done.stdout.splitlines())}


def remedy(python: Interpreter, package: Package) -> str:
    name, fix = package.name, "install a build of it for this torch"
    if name in _BUILD_FROM_SOURCE:
        flags = ("--force-reinstall", "--no-deps", "--no-cache-dir", "--no-build-isolation")
        build = python.pip_install(*flags, "--no-binary", name, f"{name}=={package.version.public}")
        force = "FLASH_ATTENTION_FORCE_BUILD=TRUE " if name == "flash-attn" else ""
        fix = f"rebuild it with `{force}{build}`, which needs nvcc of torch's CUDA version"
    return f"run `{python.pip_uninstall(name)}`, or if your run needs {name}, {fix}"
