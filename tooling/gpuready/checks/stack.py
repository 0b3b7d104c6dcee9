"""Is the trainer installed, with the packages and versions that this run needs?"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import Requirement

from gpuready.base.process import Command
from gpuready.checks.framework import check
from gpuready.facts.commands import Commands
from gpuready.findings import Finding, failed, not_applicable, passed, skipped, warned
from gpuready.machine.packages import Packages, parse_version, satisfies
from gpuready.machine.stack import CORE, FOR_TRACING, STACK, conflicts
from gpuready.plan.run_plan import Need, RunPlan
from gpuready.trainers.trainer import Reading, Trainer

if TYPE_CHECKING:
    from gpuready.machine.environment import Environment
    from gpuready.machine.torch_build import TorchBuild
    from gpuready.model.files import ModelFiles
    from gpuready.trainers.source import Source

ELSEWHERE = not_applicable("the run is for another machine")
_COMPILED = ("flash-attn", "flash-attn-3", "sageattention")
_CUT_CROSS_ENTROPY = (
    "cut-cross-entropy[transformers] @ git+https://github.com/axolotl-ai-cloud/ml-cross-entropy.git"
)


@check(
    "stack.installed",
    title="The trainer and the packages that the run needs are installed",
    needs=["torch.installed", "config.recipe"],
)
def installed(
    reading: Reading, trainer: Trainer, environment: Environment, commands: Commands
) -> Iterable[Finding]:
    plan, packages = reading.plan, environment.packages
    needs = [need for need in plan.needs if need.packages] if plan else []
    if plan and plan.hardware.is_elsewhere:
        if missing := [name for name in FOR_TRACING if name not in packages]:
            reason = f"tracing memory needs {', '.join(missing)} on this machine"
            return [skipped(reason, commands.install_missing(missing))]
        names = [trainer.package] if trainer.package else list(trainer.imports)
        names += sorted({need.packages[0] for need in needs} - {*names})
        return [passed(f"that machine will need {', '.join(names)}")]
    if trainer.package and (hidden := _from_pythonpath(trainer, environment)):
        reason = f"the run would import {hidden} from PYTHONPATH, and not the one that is checked"
        return [skipped(reason, f"unset PYTHONPATH, or install {hidden} into the environment")]
    if missing := lacking(trainer, plan, packages):
        detail = f"not installed: {', '.join(Requirement(line).name for line in missing)}"
        findings = [failed("stack.missing", detail, commands.install_missing(missing))]
    else:
        findings = []
    if trainer.package not in missing:
        findings += filter(None, (_unmet(need, packages, trainer, commands) for need in needs))
    used = (trainer.package, *trainer.imports, *(name for need in needs for name in need.packages))
    found = [str(packages[name]) for name in dict.fromkeys(used) if name and name in packages]
    return findings or [passed(", ".join(found), gist=", ".join(found[:3]))]


def _from_pythonpath(trainer: Trainer, environment: Environment) -> Path | None:
    """We read the environment without that variable, but the user's own command gets it."""
    known = {folder.resolve() for folder in environment.interpreter.path}
    if trainer.source and (file := trainer.source.file(f"{trainer.package}/__init__.py")):
        known.add(file.resolve().parents[1])  # an editable install may not be on the path
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    packages = (
        Path(folder, name)
        for folder in folders
        if Path(folder).resolve() not in known
        for name in ("torch", *STACK, str(trainer.package))
    )
    return next((path for path in packages if (path / "__init__.py").is_file()), None)


def lacking(trainer: Trainer, plan: RunPlan | None, packages: Packages) -> list[str]:
    """The requirements without which the run cannot start, even in miniature."""
    missing = trainer.missing(packages)
    if plan and plan.needs_bitsandbytes and "bitsandbytes" not in (*packages, *missing):
        missing.append(_as_trainer_asks(trainer.source, "bitsandbytes"))
    return missing


def _unmet(need: Need, packages: Packages, trainer: Trainer, commands: Commands) -> Finding | None:
    if not any(name in packages for name in need.packages):
        detail = f"{need.name} needs {need.packages[0]}, which is not installed"
        detail += ", so the run goes without it" if need.is_optional else ""
        fix = f"run `{_install(need.packages[0], trainer.source, commands)}`, or {need.way_out}"
        report = warned if need.is_optional else failed
        return report("stack.missing", detail, fix, need.setting.where)
    if need.logs_in and not _can_reach_wandb():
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


def _install(name: str, source: Source | None, commands: Commands) -> Command:
    if name == "cut-cross-entropy":  # axolotl takes only its fork, at the commit that it names
        plugin = source and source.file("axolotl/integrations/cut_cross_entropy/__init__.py")
        commit = plugin and re.search(rb"ml-cross-entropy\.git(@\w+)", plugin.read_bytes())
        return commands.install(_CUT_CROSS_ENTROPY + (commit[1].decode() if commit else ""))
    if name == "flash-attn":  # it finds the prebuilt wheel
        return commands.setup_here()
    flags = ["--no-build-isolation"] if name in _COMPILED else []
    return commands.install(*flags, _as_trainer_asks(source, name))


def _as_trainer_asks(source: Source | None, name: str) -> str:
    """With the range that the trainer declares for it, even in an extra."""
    for line in source.package.declared if source else ():
        if re.match(rf"{name.replace('-', '[-_]')}\s*[<>=!~]", line, re.IGNORECASE):
            return name + str(Requirement(line).specifier)
    return name


@check(
    "stack.versions",
    title="The installed versions work together",
    needs=["stack.installed"],
    after=["torch.arch"],
)
def versions(
    reading: Reading,
    trainer: Trainer,
    environment: Environment,
    torch: TorchBuild,
    commands: Commands,
) -> Iterable[Finding]:
    if reading.plan and reading.plan.hardware.is_elsewhere:
        return [ELSEWHERE]
    findings = list(_outside_ranges(trainer, environment, commands))
    for need in reading.plan.needs if reading.plan else ():
        if need.torch and torch.version.release < parse_version(need.torch).release:
            detail = f"{need.name} needs torch {need.torch} or later, and this is {torch}"
            repair = commands.ours("fix-torch", "--torch", f">={need.torch}")
            findings.append(failed("stack.incompatible", detail, repair, need.setting.where))
        findings += _built_for_another_torch(need, environment) if torch.cuda else ()
    if not findings and (found := list(conflicts(environment.packages, torch.version))):
        return [failed("stack.incompatible", "; ".join(found), commands.install_tested_set())]
    return findings or [passed("they accept this torch and each other")]


def _outside_ranges(
    trainer: Trainer, environment: Environment, commands: Commands
) -> Iterator[Finding]:
    if (source := trainer.source) is None:
        return
    packages = environment.packages
    declared = [d for d in packages.requirements(source.package.name) if d.name in ("torch", *CORE)]
    enforced = [Requirement(line) for line in trainer.enforced_versions()]
    # Where it checks a version itself, that check says what works.
    checked = {demand.name for demand in enforced}
    for demand in [*enforced, *(d for d in declared if d.name not in checked)]:
        if (found := packages.get(demand.name)) and not satisfies(found.version, demand):
            wanted = f"{demand.name}{demand.specifier}"
            detail = f"{source.package} needs {wanted}, and {found.version} is installed"
            fix = commands.install(_as_trainer_asks(source, demand.name))
            if demand.name == "torch":
                fix = commands.ours("fix-torch", "--torch", str(demand.specifier))
            yield failed("stack.incompatible", detail, fix)


def _built_for_another_torch(need: Need, environment: Environment) -> Iterator[Finding]:
    packages, python = environment.packages, environment.interpreter
    for name in (name for name in need.packages if name in _COMPILED and name in packages):
        from gpuready.machine.extensions import missing_symbol

        if python.torch and (symbol := missing_symbol(packages[name], python.torch)):
            detail = (
                f"{packages[name]} was built for another torch than {environment.torch}, which has"
                f" no {symbol:.60}"
            )
            again = ("--force-reinstall", "--no-deps", "--no-cache-dir", "--no-build-isolation")
            build = python.pip_install(*again, f"{name}=={packages[name].version}")
            fix = f"run `FLASH_ATTENTION_FORCE_BUILD=TRUE {build}`, or {need.way_out}"
            yield failed("stack.incompatible", detail, fix, need.setting.where)


@check("stack.model", title="The installed transformers knows the model", after=["stack.versions"])
def knows_model(plan: RunPlan, model: ModelFiles, trainer: Trainer, commands: Commands) -> Finding:
    if plan.hardware.is_elsewhere:
        return ELSEWHERE
    environment, kind = trainer.environment(), str(model.config["model_type"])
    transformers = environment.packages.get("transformers") if environment else None
    sources = (
        [*(transformers.site / "transformers/models/auto").glob("*.py")] if transformers else []
    )
    if not sources:
        return skipped("the source of transformers was not found")
    if any(f'"{kind}"'.encode() in file.read_bytes() for file in sources):
        return passed(f"{transformers} has {kind}")
    if "auto_map" in model.config and plan.trust_remote_code.value:
        return passed("the model brings its own code")
    if "auto_map" in model.config:
        fix = f"read the model's own code, and then set {plan.trust_remote_code.key}: true"
    else:
        upgrade = commands.install("--upgrade", *filter(None, [trainer.package]), "transformers")
        fix = f"name another model, or try `{upgrade}`"
    detail = f"{transformers} does not know the model type {kind}"
    return failed("model.too-new", detail, fix, plan.base_model.where)
