"""What `setup` must add to an environment, apart from torch and its companions."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from gpuready.base.errors import UserError
from gpuready.catalog import builds as catalog
from gpuready.checks.stack import lacking
from gpuready.facts import Facts
from gpuready.machine import stack
from gpuready.machine.gpu import dotted, pair
from gpuready.plan.run_plan import Need
from gpuready.repair import flash_attn
from gpuready.repair.pins import installed_pins
from gpuready.repair.plan import Installed, Preferences, as_trainer_asks
from gpuready.repair.survey import survey_machine

# These compile for a long time, come from git, or bring a torch of their own.
_LEFT_TO_THE_USER = (
    flash_attn.NAME, "flash-attn-3", "sageattention", "cut-cross-entropy", "vllm", "unsloth",
    "unsloth-zoo", "kt-kernel", "llmcompressor",
)  # fmt: skip


def unmet(needs: Iterable[Need], facts: Facts) -> list[Need]:
    there = facts.environment.packages.keys()
    return [need for need in needs if need.packages and not there & {*need.packages}]


def trainer_module(facts: Facts, preferences: Preferences) -> str | None:
    """The module whose import proves a stack that is the trainer's, and not our tested one."""
    if release := catalog.trainer_release(facts.trainer.package):
        return release.module
    return facts.trainer.package if preferences.adopted and facts.trainer.source else None


def with_extras(
    preferences: Preferences, needs: Iterable[Need], facts: Facts, installed: Installed
) -> Preferences:
    packages, trainer, pins = facts.environment.packages, facts.trainer, preferences.pins
    release = catalog.trainer_release(trainer.package)
    names, ranges = [n.packages[0] for n in unmet(needs, facts)], release.extras if release else {}
    extras = [
        as_trainer_asks(name, installed) + ranges.get(name, "")
        for name in names
        if name not in _LEFT_TO_THE_USER
    ]
    if release and installed.is_coming:
        if (python := survey_machine(facts).python) < pair(release.python):
            raise UserError(
                f"{trainer.title} needs Python {release.python}, not {dotted(python)}",
                "adopt an environment of a newer Python with --python",
            )
        extras.append(f"{trainer.name}=={pins.get(trainer.name, release.version)}")
    if trainer_module(facts, preferences):
        extras += (n for n in lacking(trainer, facts.reading.plan, packages) if n != trainer.name)
    if not preferences.adopted:
        # Only their names: the pins themselves are constraints, which may have to give way.
        held = installed_pins(packages, packages)
        extras += (n for n in pins if n != "torch" and held.get(n) not in (None, pins[n]))
    has_flash_attn = flash_attn.NAME in names and facts.on_gpu
    return replace(preferences, extras=tuple(extras), flash_attn=has_flash_attn)


def stack_requirements(preferences: Preferences, facts: Facts, installed: Installed) -> list[str]:
    """For an environment that keeps its torch."""
    if trainer_module(facts, preferences):
        return []
    packages, torch = facts.environment.packages, facts.torch.version
    missing, python = stack.missing(packages), survey_machine(facts).python
    if not preferences.adopted and (pins := catalog.tested_stack(torch, python)):
        pins = {name: preferences.pins.get(name, pin) for name, pin in pins.items()}
        if missing or any(n not in packages or str(packages[n].version) != pins[n] for n in pins):
            return [*(f"{name}=={pin}" for name, pin in pins.items()), "setuptools"]
    if not missing:
        return []
    # What is there stays. What is added is the newest, up to the tested, that goes with it.
    ceilings = catalog.tested_stack(max(torch, preferences.known_good), python) or {}
    held = [f"{name}=={packages[name].version}" for name in stack.STACK if name in packages]
    # Only through its extra does transformers tell the resolver which torch it needs.
    spelt = {"transformers": "transformers[torch]"}
    return held + [
        as_trainer_asks(n, installed)
        if n in installed.trainer_needs
        else spelt.get(n, n) + (f"<={ceilings[n]}" if n in ceilings else "")
        for n in missing
    ]


def still_lacking(need: Need, facts: Facts) -> str:
    name, python = need.packages[0], facts.interpreter
    if name != flash_attn.NAME:
        return f"{need.name} needs {name}, which setup does not install: the preflight says how"
    build = python.pip_install("--no-build-isolation", name)
    return (
        f"found no prebuilt {name} for torch {facts.environment.torch} and Python"
        f" {dotted(python.version[:2])}: {need.way_out}, or on the GPU's machine compile it, which"
        f" can take an hour, with `{build}`"
    )
