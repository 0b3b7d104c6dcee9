"""`setup`: an environment with the training stack and the torch that suits this machine."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpuready.base import process, system
from gpuready.base.commands import short_path
from gpuready.base.console import say
from gpuready.base.errors import EXIT_BLOCKED, EXIT_GPU, UserError
from gpuready.base.files import locked
from gpuready.catalog import builds as catalog
from gpuready.checks.preflight import first_fault
from gpuready.facts import Facts, Options
from gpuready.findings import Finding, failed
from gpuready.machine import stack
from gpuready.machine.interpreter import read_interpreter
from gpuready.machine.target import named_python, write_setup_record
from gpuready.project import Project
from gpuready.repair.apply import apply_plan, is_protected
from gpuready.repair.choice import Machine
from gpuready.repair.fix_torch import known_good_torch
from gpuready.repair.plan import Installed, Plan, Preferences, as_trainer_asks, make_plan
from gpuready.repair.survey import survey_environment, survey_machine
from gpuready.repair.transaction import Transaction

_WITHOUT_GPU = ("gpu.none", "gpu.other-vendor")
_NO_TORCH = failed("torch.missing", "there is no torch yet", None)
_FRESH_TORCH_FAILS = "installing again would not help: try another Python" + (
    ", or install Microsoft's Visual C++ Redistributable" if system.is_windows() else ""
)
_STATIC = ("python", "torch")  # and with them the checks of the GPU that they rest on
_STACK = ("stack.installed", "stack.versions")


@dataclass(frozen=True)
class SetUp:
    python: Path
    torch: str
    device: str
    changed: bool

    def describe(self) -> str:
        state = "Set up" if self.changed else "Up to date, so not set up again:"
        return f"{state} {short_path(self.python)}, with torch {self.torch} and the training stack"

    def to_json(self) -> dict[str, Any]:
        return vars(self)


def choose_device(project: Project, device: str) -> str:
    """`auto` means the CPU only where there is no GPU. A broken one must not pass for none."""
    if device == "cpu":
        return device
    fault = first_fault(Facts(project, Options(quick=True, only=("gpu.visible",))))
    if fault is None:
        return "cuda"
    if device == "auto" and fault.code in _WITHOUT_GPU:
        say(f"No GPU to use: {fault.detail}. Going on with the CPU.")
        return "cpu"
    fix = "pass --device cpu" if fault.code in _WITHOUT_GPU else fault.fix
    raise UserError(fault.detail, fix, EXIT_GPU)


def set_up(
    project: Project, *, device: str, python: str | None = None, force: bool = False
) -> SetUp:
    device = choose_device(project, device)
    preferences = Preferences(known_good_torch(project), whole_stack=True)
    adopted = python or named_python(project)
    with locked(project.state("locks") / "setup", "setting up"):
        python = adopted or str(_own_environment(project, device, preferences, force))
        result = _Completion(project, python, device, preferences, adopted=bool(adopted)).run()
        write_setup_record(project, result.python, adopted=bool(adopted))
    return result


def _own_environment(project: Project, device: str, preferences: Preferences, force: bool) -> Path:
    """One for each variant, shared by every task and nox session."""
    facts = Facts(project, Options(python=sys.executable, device=device, quick=True))
    empty = Installed(resumer=facts.trainer.package)
    plan = _possible(make_plan(_NO_TORCH, survey_machine(facts), empty, preferences))
    assert plan.build is not None
    variant = plan.build.torch.version.local or ("cpu" if device == "cpu" else "default")
    folder = project.root / ".nox" / variant / "train"
    python = system.python_in(folder)
    if force or not _runs(python):
        say(f"Making a virtualenv in {short_path(folder)}...")
        _make_virtualenv(folder)
    return python


def _make_virtualenv(folder: Path) -> None:
    """Not with `venv`, which Debian's Python cannot seed with pip."""
    is_virtualenv = (folder / "pyvenv.cfg").is_file()
    if folder.is_symlink() or (folder.is_dir() and not is_virtualenv and any(folder.iterdir())):
        raise UserError(
            f"{short_path(folder)} is not a virtualenv that setup made, so it is not cleared",
            "move it away, or adopt the environment with `setup --python`",
        )
    done = process.run(
        [sys.executable, "-m", "virtualenv", "--clear", "--no-periodic-update", folder]
    )
    if not done.ok:
        raise UserError(
            f"cannot make a virtualenv in {folder}:\n{done.tail(5)}",
            "check the disk's space and permissions",
        )


def _runs(python: Path) -> bool:
    try:
        return read_interpreter(python).in_venv
    except UserError:
        return False


def _possible(plan: Plan) -> Plan:
    if plan.action == "cannot":
        raise UserError(plan.reason, plan.fix, EXIT_GPU)
    return plan


class _Completion:
    """Brings one environment from whatever it holds to torch and the whole stack."""

    def __init__(
        self, project: Project, python: str, device: str, preferences: Preferences, *, adopted: bool
    ):
        self._project, self._python, self._device = project, python, device
        self._preferences, self._adopted = preferences, adopted

    def _facts(self, only: tuple[str, ...], device: str | None = None, quick: bool = True) -> Facts:
        options = Options(
            python=self._python, device=device or self._device, quick=quick, only=only
        )
        return Facts(self._project, options)

    def run(self) -> SetUp:
        Transaction(read_interpreter(self._python)).settle()
        facts = self._facts(_STATIC)
        machine, installed = survey_machine(facts), survey_environment(facts)
        if (plan := self._plan(facts, machine, installed)) is None:
            return SetUp(
                facts.interpreter.executable, str(facts.torch), self._device, changed=False
            )
        if is_protected(facts.interpreter):
            fix = (
                "leave out --python to get a separate environment, or set"
                " PIP_BREAK_SYSTEM_PACKAGES=1"
            )
            raise UserError(f"the system's package manager owns {self._python}", fix)
        for note in plan.notes:
            say(note)
        applied = apply_plan(
            plan,
            facts.environment,
            installed,
            machine,
            self._preferences,
            verify=self._verify,
            keep_for_undo=False,
        )
        if fault := applied.failure:
            detail = (
                f"the packages did not work once installed, so they were taken out: {fault.detail}"
            )
            raise UserError(
                detail,
                _FRESH_TORCH_FAILS if fault.id == "torch.import" else fault.fix,
                EXIT_GPU if self._device == "cuda" and fault.family != "stack" else EXIT_BLOCKED,
            )
        return SetUp(
            facts.interpreter.executable, str(applied.staged.plan.build), self._device, changed=True
        )

    def _plan(self, facts: Facts, machine: Machine, installed: Installed) -> Plan | None:
        fault = first_fault(facts)
        if fault and self._adopted and fault.code != "torch.missing":
            raise UserError(fault.detail, fault.fix, EXIT_GPU if facts.on_gpu else EXIT_BLOCKED)
        plan = _possible(make_plan(fault, machine, installed, self._preferences))
        if fault and (plan.fetch_torch or not facts.environment.torch):
            return plan
        wanted = self._stack_requirements(facts, machine, installed)
        if not fault and not wanted:
            return None
        return replace(plan, action="reinstall", requirements=(*plan.requirements, *wanted))

    def _stack_requirements(
        self, facts: Facts, machine: Machine, installed: Installed
    ) -> list[str]:
        packages = facts.environment.packages
        missing = stack.missing(packages)
        if not self._adopted and (
            pins := catalog.tested_stack(facts.torch.version, machine.python)
        ):
            wrong = [n for n in pins if n not in packages or str(packages[n].version) != pins[n]]
            return (
                [*(f"{name}=={pin}" for name, pin in pins.items()), "setuptools"]
                if wrong or missing
                else []
            )
        if not missing:
            return []
        # What is there stays. What is added is the newest, up to the tested, that goes with it.
        ceilings = (
            catalog.tested_stack(
                max(facts.torch.version, self._preferences.known_good), machine.python
            )
            or {}
        )
        held = [f"{name}=={packages[name].version}" for name in stack.STACK if name in packages]
        # Only through its extra does transformers tell the resolver which torch it needs.
        spelt = {"transformers": "transformers[torch]"}
        return held + [
            as_trainer_asks(n, installed)
            if n in installed.trainer_needs
            else spelt.get(n, n) + (f"<={ceilings[n]}" if n in ceilings else "")
            for n in missing
        ]

    def _verify(self) -> Finding | None:
        """The files must suit the GPU, and the stack must run. The preflight proves the rest."""
        static = self._facts(_STATIC + _STACK)
        proof = self._facts(("stack.works",), "cpu", quick=False)
        if self._project.other_config:  # what else that config needs was not ours to install
            static, proof = (Facts(Project(f.project.root), f.options) for f in (static, proof))
        return first_fault(static) or first_fault(proof)
