"""Can Triton build the launcher that it needs for each of its kernels?"""

from __future__ import annotations

import os
import shutil

from gpuready.base import system
from gpuready.base.process import Command
from gpuready.checks.framework import CPU_RUN, check
from gpuready.findings import Finding, failed, not_applicable, passed, warned
from gpuready.machine.environment import Environment
from gpuready.machine.gpu import dotted
from gpuready.machine.interpreter import Interpreter
from gpuready.machine.torch_build import TorchBuild

_OPT_OUT = "TORCH_DISABLE_NATIVE_JIT"


@check("stack.compiler", title="Triton has a C compiler", needs=["gpu.visible"])
def compiler(
    on_gpu: bool, environment: Environment, interpreter: Interpreter, torch: TorchBuild
) -> Finding:
    if not on_gpu:
        return CPU_RUN
    if "triton" not in environment.packages:
        return not_applicable("triton is not installed")
    chosen = os.environ.get("CC")  # which triton takes as one program's name, with no flags
    names = ["gcc", "clang"] if chosen is None else [chosen]
    found = next(filter(None, map(shutil.which, names)), None)
    headers = (interpreter.include / "Python.h").exists()
    if found and headers:
        return passed(f"triton can build its launcher with {found}")
    no_compiler = "no gcc or clang" if chosen is None else f"no program {chosen!r}, which CC names"
    lacking = " and ".join([no_compiler] * (not found) + ["no Python.h"] * (not headers))
    fix = _remedy(
        interpreter, unset=not found and chosen is not None, gcc=not found, headers=not headers
    )
    if _runs_ordinary_operations(interpreter):
        detail = (
            f"there is {lacking}, and torch {torch} sends ordinary operations to triton, such"
            f" as many models' rotary embeddings. Without root, {_OPT_OUT}=1 turns that off"
        )
        return failed("stack.no-compiler", detail, fix)
    detail = f"there is {lacking}, so torch.compile and triton's kernels will fail"
    return warned("stack.no-compiler", detail, fix)


def _runs_ordinary_operations(interpreter: Interpreter) -> bool:
    """With no fallback when the build fails (pytorch/pytorch#196977)."""
    torch = interpreter.torch
    has_overrides = torch is not None and any(torch.glob("_native/ops/*/triton_impl.py"))
    return has_overrides and os.environ.get(_OPT_OUT) != "1"


def _remedy(interpreter: Interpreter, *, unset: bool, gcc: bool, headers: bool) -> str:
    gcc = gcc and not (shutil.which("gcc") or shutil.which("clang"))
    # gcc only recommends the C library's headers, and images leave recommendations out.
    packages = ["gcc", "libc6-dev"] * gcc
    packages += [f"python{dotted(interpreter.version[:2])}-dev"] * headers
    if packages and not shutil.which("apt-get"):
        return "unset CC, and " * unset + f"install your system's equal of {', '.join(packages)}"
    sudo = "" if system.is_root() else "sudo "
    install = [f"{sudo}apt-get update", f"{sudo}apt-get install -y {' '.join(packages)}"]
    return Command(" && ".join(["unset CC"] * unset + install * bool(packages)))
