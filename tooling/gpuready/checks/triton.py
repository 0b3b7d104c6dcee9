"""Can Triton build the launcher that it needs for each of its kernels?"""

from __future__ import annotations

import os
import shutil

from gpuready.base import system
from gpuready.base.process import Command
from gpuready.checks.facts import Facts
from gpuready.checks.framework import check
from gpuready.checks.gpu import CPU_RUN
from gpuready.findings import Finding, not_applicable, passed, warned
from gpuready.machine.gpu import dotted


@check("stack.compiler", title="Triton has a C compiler", needs=["gpu.visible", "torch.installed"])
def compiler(facts: Facts) -> Finding:
    if not facts.on_gpu:
        return CPU_RUN
    if "triton" not in facts.environment.packages:
        return not_applicable("triton is not installed")
    names = [os.environ["CC"].split()[0]] if os.environ.get("CC", "").strip() else ["gcc", "clang"]
    found = next(filter(None, map(shutil.which, names)), None)
    headers = (facts.interpreter.include / "Python.h").exists()
    if found and headers:
        return passed(f"triton can build its launcher with {found}")
    lacking = " and ".join(
        [f"no {' or '.join(names)}"] * (not found) + ["no Python.h"] * (not headers)
    )
    packages = ["gcc"] * (not found) + [f"python{dotted(facts.interpreter.version[:2])}-dev"] * (
        not headers
    )
    sudo = "" if system.is_root() else "sudo "
    fix = Command(f"{sudo}apt-get update && {sudo}apt-get install -y {' '.join(packages)}")
    detail = f"there is {lacking}, so torch.compile and triton's kernels will fail"
    return warned(
        "stack.no-compiler",
        detail,
        fix if shutil.which("apt-get") else f"install {' and '.join(packages)}",
    )
