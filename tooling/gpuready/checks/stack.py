"""Is the training stack there, and do its files say that it can work?"""

from __future__ import annotations

import os
import re
from pathlib import Path

from gpuready.base.commands import short_path
from gpuready.base.process import Command
from gpuready.checks.commands import (
    command_for,
    install_beside_torch,
    install_tested_set,
    reinstall_bitsandbytes,
)
from gpuready.checks.framework import check
from gpuready.checks.gpu import CPU_RUN
from gpuready.facts import Facts
from gpuready.findings import Finding, failed, not_applicable, passed, warned
from gpuready.machine import stack
from gpuready.machine.architectures import listed, read_architectures
from gpuready.machine.gpu import Pair, dotted
from gpuready.machine.packages import Package

_FIRST_TO_SHARD = (2, 7)  # with the FSDP2 calls that we make
_TESTED_SHARDING = ">=2.13"
_FIRST_TO_TRY_NEIGHBOURS = (0, 50)  # older bitsandbytes needs a binary for the exact CUDA version


def needs_bitsandbytes(facts: Facts) -> bool:
    plan = facts.plan_if_any
    return plan is None or plan.needs_bitsandbytes


@check("stack.installed", title="The training stack is installed", needs=["torch.installed"])
def installed(facts: Facts) -> Finding:
    packages = facts.environment.packages
    if missing := stack.missing(packages):
        fix = facts.project.command("setup", "--python", short_path(facts.interpreter.executable))
        return failed("stack.missing", f"not installed: {', '.join(missing)}", fix)
    found = [str(packages[name]) for name in stack.STACK]
    return _recipes_needs(facts) or passed(", ".join(found), gist=", ".join(found[:3]))


def _recipes_needs(facts: Facts) -> Finding | None:
    if (plan := facts.plan_if_any) is None or plan.hardware.is_elsewhere:
        return None
    if plan.sharding and facts.torch.version.release < _FIRST_TO_SHARD:
        detail = (
            f"sharding needs torch {dotted(_FIRST_TO_SHARD)} or later, and this is {facts.torch}"
        )
        repair = command_for(facts, "fix-torch", "--torch", _TESTED_SHARDING)
        return failed("stack.incompatible", detail, repair, plan.sharding.library.where)
    for need in (need for need in plan.needs if need.setting is not plan.attention):
        if not any(name in facts.environment.packages for name in need.packages):
            fix = f"run `{install_beside_torch(facts, need.packages[0])}`, or {need.way_out}"
            detail = f"{need.name} needs {need.packages[0]}, which is not installed"
            return failed("stack.missing", detail, fix, need.setting.where)
        if "wandb" in need.packages and not _can_reach_wandb():
            fix = f"run `wandb login`, set WANDB_API_KEY or WANDB_MODE=offline, or {need.way_out}"
            return failed("config.bad-value", "wandb is not logged in", fix, need.setting.where)
    return None


def _can_reach_wandb() -> bool:
    """Without a key it stops the run to ask for one."""
    keys = Path(os.environ.get("NETRC", "~/.netrc")).expanduser()
    return bool(
        os.environ.get("WANDB_MODE") in ("offline", "disabled", "dryrun")
        or any(os.environ.get(f"WANDB_{name}") for name in ("API_KEY", "IDENTITY_TOKEN_FILE"))
        or (keys.is_file() and re.search(rb"wandb|login\s+user\b", keys.read_bytes()))
    )


@check(
    "stack.versions",
    title="The stack's versions work together",
    needs=["stack.installed"],
    after=["torch.arch"],
)
def versions(facts: Facts) -> Finding:
    if conflicts := list(stack.conflicts(facts.environment.packages, facts.torch.version)):
        return failed("stack.incompatible", "; ".join(conflicts), install_tested_set(facts))
    return passed("they accept this torch and each other")


@check(
    "stack.bitsandbytes",
    title="bitsandbytes has a binary for this CUDA and GPU",
    needs=["stack.installed", "torch.arch"],
)
def bitsandbytes(facts: Facts) -> Finding:
    if not facts.on_gpu or facts.torch.cuda is None:
        return CPU_RUN
    if facts.trainer and not needs_bitsandbytes(facts):
        return not_applicable("the run does not use it")
    package = facts.environment.packages["bitsandbytes"]
    report = failed if needs_bitsandbytes(facts) else warned
    override = os.environ.get("BNB_CUDA_VERSION")
    binaries = _binaries(package)
    binary = _choose(package, binaries, facts.torch.cuda, override)
    if binary is None and override is not None:
        detail = (
            f"BNB_CUDA_VERSION={override!r} names no CUDA {facts.torch.cuda[0]} binary of {package}"
        )
        return report("stack.bitsandbytes", detail, Command("unset BNB_CUDA_VERSION"))
    if binary is None:
        found = ", ".join(map(dotted, sorted(binaries))) or "none"
        detail = f"{package} has binaries for CUDA {found}; torch needs {dotted(facts.torch.cuda)}"
        return report("stack.bitsandbytes", detail, reinstall_bitsandbytes(facts))
    architectures = read_architectures(binary)
    for gpu in facts.hardware.gpus if architectures else ():
        if gpu.capability and not any(a.runs_on(gpu.capability) for a in architectures):
            detail = (
                f"{package} has code for {listed(architectures)}; {gpu.label}"
                f" needs {dotted(gpu.capability)}"
            )
            too_old = gpu.capability < architectures[0].capability
            fix: str = reinstall_bitsandbytes(facts)
            if too_old:
                fix = "use a newer GPU, or neither 4-bit weights nor an 8-bit optimizer"
            return report("stack.bitsandbytes", detail, fix)
    return passed(f"it will load {binary.name}")


def _binaries(package: Package) -> dict[Pair, Path]:
    return {
        (int(match[1]), int(match[2])): path
        for path in (package.site / "bitsandbytes").glob("*.so")
        if (match := re.fullmatch(r"libbitsandbytes_cuda(\d+)(\d)\.so", path.name))
    }


def _choose(
    package: Package, binaries: dict[Pair, Path], cuda: Pair, override: str | None
) -> Path | None:
    """The binary that bitsandbytes would load, if it suits this torch."""
    usable = {version: path for version, path in binaries.items() if version[0] == cuda[0]}
    if override is not None:
        return next((p for p in usable.values() if p.name.endswith(f"cuda{override}.so")), None)
    if package.version.release < _FIRST_TO_TRY_NEIGHBOURS or not usable:
        return usable.get(cuda)
    return usable[max((version for version in usable if version <= cuda), default=min(usable))]
