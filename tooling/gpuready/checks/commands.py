"""Commands that fix the target environment. Each one changes something when it is run."""

from __future__ import annotations

import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from gpuready.base.commands import short_path
from gpuready.base.process import Command
from gpuready.facts import Facts
from gpuready.machine.packages import satisfies
from gpuready.machine.stack import STACK
from gpuready.machine.target import Target

if TYPE_CHECKING:
    from gpuready.machine.packages import Package
    from gpuready.workers.protocol import Error


def python_flag(facts: Facts) -> tuple[str, ...]:
    """What makes another command choose the same interpreter."""
    named = facts.options.python or facts.options.prefer_own_python
    if named and isinstance(target := facts.target_or_error, Target) and not target.is_default:
        return ("--python", short_path(target.python))
    return ()


def command_for(facts: Facts, task: str, *arguments: str) -> Command:
    """One of our commands, aimed at the same recipe and interpreter as this run."""
    if task == "fix-torch" and not facts.on_gpu:  # or it would ask for a GPU first
        arguments += ("--device", "cpu")
    return facts.project.command(task, *arguments, *python_flag(facts))


def trainer_command(facts: Facts) -> str:
    """What starts another trainer's run, on the GPUs and in the environment that were judged."""
    if not (overrides := facts.project.overrides):
        return _launch_command(facts)
    from gpuready.recipe.overrides import as_lines

    file = short_path(facts.plan.config)
    return (
        f"set {as_lines(overrides)} in {file}, as --set did not, then run {_launch_command(facts)}"
    )


def _launch_command(facts: Facts) -> str:
    trainer, hardware = facts.trainer, facts.plan.hardware
    assert trainer is not None
    if (launch := trainer.launch(short_path(trainer.file.path), hardware)) is None:
        return f"your own script, since {trainer.title} has no command for {trainer.method}"
    (program, *arguments), variables = launch.words, dict(launch.variables)
    if hardware.driver and len(hardware.gpus) < len(facts.gpus):
        variables["CUDA_VISIBLE_DEVICES"] = hardware.variables["CUDA_VISIBLE_DEVICES"] or ""
    if facts.installed_trainer and not hardware.is_elsewhere:
        scripts, on_path = facts.interpreter.executable.parent, shutil.which(program)
        if (scripts / program).exists() and not (on_path and Path(on_path).parent == scripts):
            # They start their launcher by name, so its folder must be on PATH.
            start = f'PATH={shlex.quote(str(scripts))}:"$PATH"'
            return Command(f"{start} {_with_variables(variables, [program, *arguments])}")
    return Command(_with_variables(variables, [program, *arguments]))


def _with_variables(variables: dict[str, str], words: list[str]) -> str:
    return " ".join([*(f"{n}={shlex.quote(v)}" for n, v in variables.items()), shlex.join(words)])


def _tested_pins(facts: Facts) -> dict[str, str] | None:
    from gpuready.catalog.builds import tested_stack

    return tested_stack(facts.torch.version, facts.interpreter.version)


def has_tested_set(facts: Facts) -> bool:
    packages, pins = facts.environment.packages, _tested_pins(facts)
    if source := facts.installed_trainer:
        return all(
            demand.name in packages and satisfies(packages[demand.name].version, demand)
            for demand in packages.requirements(source.package.name)
        )
    return pins is not None and all(
        name in packages and str(packages[name].version) == pin for name, pin in pins.items()
    )


def install_tested_set(facts: Facts) -> Command:
    """Beside another trainer, that is the set which it declares."""
    if source := facts.installed_trainer:
        return install_beside_torch(facts, f"{source.package.name}=={source.version}")
    if (pins := _tested_pins(facts)) is None:
        return command_for(facts, "fix-torch", "--torch", ">=2.5")
    return install_beside_torch(facts, *(f"{name}=={pin}" for name, pin in pins.items()))


def install_beside_torch(facts: Facts, *arguments: str) -> Command:
    """torch is named so that the installer cannot replace it along the way."""
    torch = facts.environment.packages.get("torch")
    return facts.interpreter.pip_install(
        *arguments, *([f"torch=={torch.version}"] if torch else [])
    )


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
    roots = [facts.installed_trainer.package.name] if facts.installed_trainer else STACK
    needed = packages.closure(Requirement(name) for name in (*roots, "torch"))
    asked = {name for need in facts.plan.needs for name in need.packages} if facts.trainer else ()
    if optional := next((p for p in involved if p.name not in (*needed, *asked)), None):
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
    limits = sorted(
        {str(clause) for demand in needed.get(culprit.name, ()) for clause in demand.specifier}
    )
    return _reinstall(facts, culprit.name + ",".join(limits))


def _provider(facts: Facts, module: str) -> Package | None:
    packages = facts.environment.packages
    if module in ("gpuready", "__main__", *sys.stdlib_module_names):
        return None
    files = (f"{module}/__init__.py", f"{module}.py")
    return packages.get(module.lower().replace("_", "-")) or next(
        (package for package in packages.values() if any(f in package.files for f in files)), None
    )
