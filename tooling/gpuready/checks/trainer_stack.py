"""Is another trainer installed, with the packages and versions that this config needs?"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from packaging.requirements import Requirement

from gpuready.base.commands import short_path
from gpuready.base.process import Command
from gpuready.checks import proof, stack
from gpuready.checks.commands import command_for, install_beside_torch, mend_import
from gpuready.checks.framework import check
from gpuready.checks.trainer_config import trainer_of
from gpuready.facts import Facts
from gpuready.findings import Finding, failed, not_applicable, passed, skipped, warned
from gpuready.machine import stack as versions_of
from gpuready.machine.packages import satisfies
from gpuready.plan.run_plan import Need

# What the memory trace imports, and what every trainer does.
_TRACE = ("transformers", "peft", "accelerate")
_CORE = (*_TRACE, "trl", "datasets", "tokenizers")
_COMPILED = ("flash-attn", "flash-attn-3", "sageattention")
_IMPORTED = {
    "flash-attn": "flash_attn", "liger-kernel": "liger_kernel", "xformers": "xformers.ops",
    "torchao": "torchao",
}  # fmt: skip
_CUT_CROSS_ENTROPY = (
    "cut-cross-entropy[transformers] @ git+https://github.com/axolotl-ai-cloud/ml-cross-entropy.git"
)


def _is_for_elsewhere(facts: Facts) -> bool:
    return facts.plan.hardware.is_elsewhere


@check(
    "stack.installed",
    title="The trainer and the packages that the config needs are installed",
    needs=["torch.installed", "config.recipe"],
)
def installed(facts: Facts) -> Iterable[Finding]:
    trainer, source, packages = (
        trainer_of(facts),
        facts.installed_trainer,
        facts.environment.packages,
    )
    python = short_path(facts.interpreter.executable)
    if _is_for_elsewhere(facts):
        if missing := [name for name in _TRACE if name not in packages]:
            detail = f"tracing memory needs {', '.join(missing)}"
            return [failed("stack.missing", detail, install_beside_torch(facts, *missing))]
        names = sorted({need.packages[0] for need in facts.plan.needs if need.packages})
        return [passed(f"that machine will need {', '.join([trainer.name, *names])}")]
    if source is None:
        install = facts.interpreter.pip_install(trainer.name)
        fix = f"name the Python that has it with --python, or run `{install}`"
        return [failed("stack.missing", f"{python} has no {trainer.title}", fix)]
    core = [demand for demand in packages.requirements(trainer.name) if demand.name in _CORE]
    missing = [f"{demand.name}{demand.specifier}" for demand in core if demand.name not in packages]
    if facts.plan.needs_bitsandbytes and "bitsandbytes" not in packages:
        missing.append(_as_trainer_asks(facts, "bitsandbytes"))
    findings = list(_unmet_needs(facts))
    if missing:
        detail = f"not installed: {', '.join(Requirement(line).name for line in missing)}"
        findings.insert(0, failed("stack.missing", detail, install_beside_torch(facts, *missing)))
    used = {trainer.name, *(name for need in facts.plan.needs for name in need.packages)}
    return findings or [passed(", ".join(str(packages[n]) for n in sorted(used & {*packages})))]


def _unmet_needs(facts: Facts) -> Iterator[Finding]:
    packages = facts.environment.packages
    for need in facts.plan.needs:
        if need.packages and not any(name in packages for name in need.packages):
            detail = f"{need.name} needs {need.packages[0]}, which is not installed"
            detail += ", so the run goes without it" if need.is_optional else ""
            fix = f"run `{_install(facts, need)}`, or {need.way_out}"
            report = warned if need.is_optional else failed
            yield report("stack.missing", detail, fix, need.setting.where)


def _install(facts: Facts, need: Need) -> Command:
    name = need.packages[0]
    if name == "cut-cross-entropy":
        return install_beside_torch(facts, _cut_cross_entropy(facts))
    flags = ["--no-build-isolation"] if name in _COMPILED else []
    return install_beside_torch(facts, *flags, _as_trainer_asks(facts, name))


def _cut_cross_entropy(facts: Facts) -> str:
    """axolotl takes only its own fork, at the commit that its plugin names."""
    source = facts.installed_trainer
    plugin = source and source.file("axolotl/integrations/cut_cross_entropy/__init__.py")
    commit = plugin and re.search(rb"ml-cross-entropy\.git(@\w+)", plugin.read_bytes())
    return _CUT_CROSS_ENTROPY + (commit[1].decode() if commit else "")


def _as_trainer_asks(facts: Facts, name: str) -> str:
    """With the range that the trainer declares for it, even in an extra."""
    source = facts.installed_trainer
    for line in source.package.declared if source else ():
        if re.match(rf"{name.replace('-', '[-_]')}\s*[<>=!~]", line, re.IGNORECASE):
            return name + str(Requirement(line).specifier)
    return name


@check(
    "stack.versions",
    title="The installed versions are those that the trainer takes",
    needs=["stack.installed"],
    after=["torch.arch"],
)
def versions(facts: Facts) -> Iterable[Finding]:
    packages, source = facts.environment.packages, facts.installed_trainer
    if source is None or _is_for_elsewhere(facts):
        return [not_applicable("the run is for another machine")]
    findings = [*_outside_ranges(facts), *_built_for_another_torch(facts)]
    if not findings and (conflicts := list(versions_of.conflicts(packages, facts.torch.version))):
        return [failed("stack.incompatible", "; ".join(conflicts), mend_import(facts, None))]
    return findings or [passed(f"they are within the ranges of {source.package}")]


def _outside_ranges(facts: Facts) -> Iterator[Finding]:
    trainer, packages = trainer_of(facts), facts.environment.packages
    declared = [d for d in packages.requirements(trainer.name) if d.name in ("torch", *_CORE)]
    enforced = [Requirement(line) for line in trainer.enforced_versions()]
    # Where it checks a version itself, that check says what works.
    checked = {demand.name for demand in enforced}
    for demand in [*enforced, *(d for d in declared if d.name not in checked)]:
        if (found := packages.get(demand.name)) and not satisfies(found.version, demand):
            wanted = f"{demand.name}{demand.specifier}"
            detail = f"{packages[trainer.name]} needs {wanted}, and {found.version} is installed"
            fix = install_beside_torch(facts, _as_trainer_asks(facts, demand.name))
            if demand.name == "torch":
                repair = command_for(facts, "fix-torch", "--torch", str(demand.specifier))
                fix = repair if facts.on_gpu else facts.interpreter.pip_install(wanted)
            yield failed("stack.incompatible", detail, fix)


def _built_for_another_torch(facts: Facts) -> Iterator[Finding]:
    from gpuready.machine.extensions import missing_symbol

    packages, torch = facts.environment.packages, facts.interpreter.torch
    for need in facts.plan.needs if torch and facts.torch.cuda else ():
        for name in (name for name in need.packages if name in _COMPILED and name in packages):
            if torch and (symbol := missing_symbol(packages[name], torch)):
                detail = (
                    f"{packages[name]} was built for another torch than {facts.torch}, which has no"
                    f" {symbol:.60}"
                )
                again = ("--force-reinstall", "--no-deps", "--no-cache-dir", "--no-build-isolation")
                build = facts.interpreter.pip_install(*again, f"{name}=={packages[name].version}")
                fix = f"run `FLASH_ATTENTION_FORCE_BUILD=TRUE {build}`, or {need.way_out}"
                yield failed("stack.incompatible", detail, fix, need.setting.where)


@check(
    "stack.works",
    title="The packages import and run a step",
    needs=["stack.versions", "gpu.kernel"],
    after=["stack.bitsandbytes"],
)
def works(facts: Facts) -> Finding:
    packages = facts.environment.packages
    used = [name for need in facts.plan.needs for name in need.packages if name in packages]
    extras = [_IMPORTED[name] for name in used if name in _IMPORTED and facts.on_gpu]
    nf4 = stack.needs_bitsandbytes(facts) and not _is_for_elsewhere(facts)
    return proof.try_stack(facts, [*(name for name in _TRACE if name in packages), *extras], nf4)


CHECKS = (installed, versions, works)


@check(
    "stack.model",
    title="The installed transformers knows the model",
    needs=["model.files"],
    after=["stack.versions"],
)
def knows_model(facts: Facts) -> Finding:
    source, config = facts.installed_trainer, facts.model.config
    if source is None or _is_for_elsewhere(facts):
        return not_applicable("the trainer's environment is not here")
    folder, kind = source.file("transformers/models/auto"), str(config["model_type"])
    if folder is None:
        return skipped("transformers is not installed")
    transformers = facts.environment.packages.get("transformers")
    if any(f'"{kind}"'.encode() in file.read_bytes() for file in folder.glob("*.py")):
        return passed(f"{transformers} has {kind}")
    trust = facts.plan.trust_remote_code
    detail = f"{transformers} does not know the model type {kind}"
    if "auto_map" in config and trust.value:
        return passed("the model brings its own code")
    if "auto_map" in config:
        fix = f"read the model's own code, and then set {trust.key}: true"
    else:
        upgrade = install_beside_torch(facts, "--upgrade", trainer_of(facts).name, "transformers")
        fix = f"name another model, or try `{upgrade}`"
    return failed("model.too-new", detail, fix, facts.plan.base_model.where)
