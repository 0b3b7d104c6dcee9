"""The commands that remedies name, each aimed at the config and interpreter that were judged."""

from __future__ import annotations

import shlex
import shutil
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gpuready.base.commands import short_path
from gpuready.base.process import Command
from gpuready.facts.options import Options
from gpuready.machine.packages import Package, satisfies
from gpuready.machine.stack import STACK
from gpuready.plan.run_plan import RunPlan
from gpuready.project import Project
from gpuready.trainers.trainer import Trainer

if TYPE_CHECKING:
    from gpuready.machine.environment import Environment
    from gpuready.workers.protocol import Error


@dataclass(frozen=True)
class Commands:
    project: Project
    options: Options
    trainer: Trainer
    python_flag: Callable[[], tuple[str, ...]]  # what makes another command choose this Python
    environment: Callable[[], Environment]

    def ours(self, task: str, *arguments: str) -> Command:
        if task == "fix-torch" and self.options.device == "cpu":  # or it would ask for a GPU first
            arguments += ("--device", "cpu")
        return self.project.command(task, *arguments, *self.python_flag())

    # Starting the run

    def start(self, plan: RunPlan) -> str:
        """On the GPUs and in the environment that were judged, or else on the rented machine."""
        elsewhere = plan.hardware.is_elsewhere
        if self.trainer.program is None and elsewhere:
            return f"on that machine, run {self.project.command('all', elsewhere=True)}"
        if self.trainer.program is None:
            return self.ours("train", *self.trainer.resume_flags(plan), *self.options.run_flags)
        start = self._launch(plan)
        if overrides := self.project.overrides:
            from gpuready.recipe.overrides import as_lines

            file = short_path(plan.config)
            start = f"set {as_lines(overrides)} in {file}, as --set did not, then run {start}"
        check = self.project.command("preflight", elsewhere=True)
        start = "that command itself" if elsewhere and self.project.words else start
        return f"on that machine, run {check}, then {start}" if elsewhere else start

    def _launch(self, plan: RunPlan) -> str:
        trainer, hardware = self.trainer, plan.hardware
        if (launch := trainer.launch(short_path(plan.config), hardware)) is None:
            return f"your own script, since {trainer.title} has no command for {plan.method}"
        variables, program = dict(launch.variables), launch.words[0]
        if hardware.driver and len(hardware.gpus) < len(hardware.driver.visible):
            variables["CUDA_VISIBLE_DEVICES"] = hardware.variables["CUDA_VISIBLE_DEVICES"] or ""
        words = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        if trainer.source and not hardware.is_elsewhere:
            scripts = self.environment().interpreter.executable.parent
            on_path = shutil.which(program)
            if (scripts / program).exists() and not (on_path and Path(on_path).parent == scripts):
                # They start their launcher by name, so its folder must be on PATH.
                words.insert(0, f'PATH={shlex.quote(str(scripts))}:"$PATH"')
        return Command(" ".join([*words, shlex.join(launch.words)]))

    # Changing the environment

    def install(self, *arguments: str) -> Command:
        """torch is named so that the installer cannot replace it along the way."""
        environment = self.environment()
        torch = environment.packages.get("torch")
        pin = [f"torch=={torch.version}"] if torch else []
        return environment.interpreter.pip_install(*arguments, *pin)

    def setup_here(self) -> Command:
        python = short_path(self.environment().interpreter.executable)
        return self.project.command("setup", "--python", python)

    def install_missing(self, requirements: Collection[str]) -> str:
        """`setup` installs what our own trainer needs, in the versions that were tested."""
        if self.trainer.program is None:
            return self.setup_here()
        if self.trainer.package and self.trainer.package in requirements:
            setup = self.project.command("setup")
            return f"name the Python that has it with --python, or run `{setup}`"
        return self.install(*requirements)

    def _tested_pins(self) -> dict[str, str] | None:
        from gpuready.catalog.builds import tested_stack

        environment = self.environment()
        torch = environment.torch
        return tested_stack(torch.version, environment.interpreter.version) if torch else None

    def has_tested_set(self) -> bool:
        packages, pins = self.environment().packages, self._tested_pins()
        if source := self.trainer.source:
            return all(
                demand.name in packages and satisfies(packages[demand.name].version, demand)
                for demand in packages.requirements(source.package.name)
            )
        return pins is not None and all(
            name in packages and str(packages[name].version) == pin for name, pin in pins.items()
        )

    def install_tested_set(self) -> Command:
        """Beside another trainer, that is the set which it declares."""
        if source := self.trainer.source:
            return self.install(f"{source.package.name}=={source.version}")
        if (pins := self._tested_pins()) is None:
            return self.ours("fix-torch", "--torch", ">=2.5")
        return self.install(*(f"{name}=={pin}" for name, pin in pins.items()))

    def reinstall_bitsandbytes(self) -> Command:
        pin = (self._tested_pins() or {}).get("bitsandbytes")
        return self._reinstall(f"bitsandbytes=={pin}" if pin else "bitsandbytes")

    def _reinstall(self, requirement: str) -> Command:
        python = self.environment().interpreter
        return python.pip_install("--force-reinstall", "--no-deps", requirement)

    def import_error_fix(self, error: Error | None, wanted: Collection[str] = ()) -> str:
        """A package that is neither in the stack nor `wanted` by the run is often the cause."""
        from packaging.requirements import Requirement

        if remedy := lacking_from_python(error):
            return remedy
        packages, python = self.environment().packages, self.environment().interpreter
        involved = list(filter(None, map(self._provider, error["modules"] if error else ())))
        roots = [source.package.name] if (source := self.trainer.source) else STACK
        needed = packages.closure(Requirement(name) for name in (*roots, "torch"))
        if optional := next((p for p in involved if p.name not in (*needed, *wanted)), None):
            upgrade = python.pip_install("--upgrade", optional.name)
            return (
                f"{optional} is at fault, and the run does not need it: run"
                f" `{python.pip_uninstall(optional.name)}`, or to keep it try `{upgrade}`"
            )
        culprit = involved[-1] if involved else None
        absent = any(name not in packages for name in needed if not name.startswith("nvidia-"))
        ours = culprit is None or culprit.name in (*STACK, "torch")
        if absent or (ours and not self.has_tested_set()):
            return self.install_tested_set()
        if culprit is None or culprit.name == "torch":
            return f"make a clean environment with `{self.project.command('setup', '--force')}`"
        if ours:
            return self._reinstall(f"{culprit.name}=={culprit.version}")
        limits = {str(part) for demand in needed.get(culprit.name, ()) for part in demand.specifier}
        return self._reinstall(culprit.name + ",".join(sorted(limits)))

    def _provider(self, module: str) -> Package | None:
        packages = self.environment().packages
        if module in ("gpuready", "__main__", *sys.stdlib_module_names):
            return None
        files = (f"{module}/__init__.py", f"{module}.py")
        return packages.get(module.lower().replace("_", "-")) or next(
            (item for item in packages.values() if any(file in item.files for file in files)), None
        )


def lacking_from_python(error: Error | None) -> str | None:
    """The remedy, if Python itself was built without the module that is missing."""
    module = error and error["missing_module"]
    if not module or module not in sys.stdlib_module_names:
        return None
    return (
        f"this Python was built without {module.lstrip('_')}, which pip cannot add: use another"
        " Python, such as the system's, conda's or uv's"
    )
