"""Commands that mend the target environment. Each one changes something when it is run."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from gpuready.base.commands import short_path
from gpuready.base.process import Command
from gpuready.checks.facts import Facts
from gpuready.machine.stack import STACK
from gpuready.machine.target import Target

if TYPE_CHECKING:
    from gpuready.machine.packages import Package
    from gpuready.workers.protocol import Error


def python_flag(facts: Facts) -> tuple[str, ...]:
    """What makes another command choose the same interpreter."""
    named = facts.options.python or facts.options.prefer_own_python
    if named and isinstance(target := facts.target_or_error, Target):
        return ("--python", short_path(target.python))
    return ()


def command_for(facts: Facts, task: str, *arguments: str) -> Command:
    """One of our commands, aimed at the same recipe and interpreter as this run."""
    return facts.project.command(task, *arguments, *python_flag(facts))


def _tested_pins(facts: Facts) -> dict[str, str] | None:
    from gpuready.catalog.builds import tested_stack

    return tested_stack(facts.torch.version, facts.interpreter.version)


def has_tested_set(facts: Facts) -> bool:
    packages, pins = facts.environment.packages, _tested_pins(facts)
    return pins is not None and all(
        name in packages and str(packages[name].version) == pin for name, pin in pins.items()
    )


def install_tested_set(facts: Facts) -> Command:
    if (pins := _tested_pins(facts)) is None:
        return command_for(facts, "fix-torch", "--torch", ">=2.5")
    # torch is named so that the installer cannot replace it along the way.
    torch = facts.environment.packages.get("torch")
    held = [f"torch=={torch.version}"] if torch else []
    return facts.interpreter.pip_install(*(f"{name}=={pin}" for name, pin in pins.items()), *held)


def reinstall_bitsandbytes(facts: Facts) -> Command:
    pin = (_tested_pins(facts) or {}).get("bitsandbytes")
    return _reinstall(facts, f"bitsandbytes=={pin}" if pin else "bitsandbytes")


def _reinstall(facts: Facts, requirement: str) -> Command:
    return facts.interpreter.pip_install("--force-reinstall", "--no-deps", requirement)


def lacking_from_python(error: Error | None) -> str | None:
    """The remedy, if Python itself was built without the module that is missing."""
    module = error and error["missing_module"]
    if not module or module not in sys.stdlib_module_names:
        return None
    return (
        f"this Python was built without {module.lstrip('_')}, which pip cannot add: use another"
        " Python, such as the system's, conda's or uv's"
    )


def mend_import(facts: Facts, error: Error | None) -> str:
    """The stack failed to import or to run. Another package than its own is often why."""
    from packaging.requirements import Requirement

    if remedy := lacking_from_python(error):
        return remedy
    packages = facts.environment.packages
    involved = [p for name in (error["modules"] if error else ()) if (p := _provider(facts, name))]
    needed = packages.closure(Requirement(name) for name in (*STACK, "torch"))
    if optional := next((package for package in involved if package.name not in needed), None):
        upgrade = facts.interpreter.pip_install("--upgrade", optional.name)
        remove = facts.interpreter.pip_uninstall(optional.name)
        return (
            f"{optional} is at fault, and the run does not need it: run `{remove}`, or to keep it"
            f" try `{upgrade}`"
        )
    culprit = involved[-1] if involved else None
    absent = any(name not in packages for name in needed if not name.startswith("nvidia-"))
    ours = culprit is None or culprit.name in (*STACK, "torch")
    if absent or (ours and not has_tested_set(facts)):
        return install_tested_set(facts)
    if culprit is None or culprit.name == "torch":
        return f"make a clean environment with `{facts.project.command('setup', '--force')}`"
    if ours:
        return _reinstall(facts, f"{culprit.name}=={culprit.version}")
    limits = sorted({str(clause) for demand in needed[culprit.name] for clause in demand.specifier})
    return _reinstall(facts, culprit.name + ",".join(limits))


def _provider(facts: Facts, module: str) -> Package | None:
    packages = facts.environment.packages
    if module in ("gpuready", "__main__", *sys.stdlib_module_names):
        return None
    files = (f"{module}/__init__.py", f"{module}.py")
    return packages.get(module.lower().replace("_", "-")) or next(
        (package for package in packages.values() if any(f in package.files for f in files)), None
    )
