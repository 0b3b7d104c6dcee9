"""`setup`: an environment with all that the run needs, and a torch that suits it and the GPU."""

from __future__ import annotations

import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gpuready.base import process, system
from gpuready.base.commands import short_path
from gpuready.base.console import say
from gpuready.base.errors import EXIT_BLOCKED, EXIT_GPU, UserError
from gpuready.base.files import locked
from gpuready.catalog import builds as catalog
from gpuready.catalog.cards import find_card
from gpuready.checks.command import trainings
from gpuready.checks.preflight import first_fault, run_preflight
from gpuready.checks.stack import lacking
from gpuready.facts import Facts, Options
from gpuready.findings import Finding, failed
from gpuready.machine import stack
from gpuready.machine.environment import Environment
from gpuready.machine.gpu import dotted, pair
from gpuready.machine.interpreter import read_interpreter
from gpuready.machine.target import named_python, write_setup_record
from gpuready.observe.command import scripts_in
from gpuready.plan.run_plan import Need
from gpuready.project import Project
from gpuready.repair import flash_attn
from gpuready.repair.apply import apply_plan, is_protected
from gpuready.repair.choice import Machine
from gpuready.repair.fix_torch import known_good_torch
from gpuready.repair.pins import installed_pins, pins_file, read_pins, write_pins
from gpuready.repair.plan import (
    Installed,
    Plan,
    Preferences,
    as_trainer_asks,
    make_plan,
    refused_torch,
    with_additions,
)
from gpuready.repair.survey import expecting, survey_environment, survey_machine
from gpuready.repair.transaction import Transaction

_WITHOUT_GPU = ("gpu.none", "gpu.other-vendor")
_NO_TORCH = failed("torch.missing", "there is no torch yet", None)
_FRESH_TORCH_FAILS = "installing again would not help: try another Python" + (
    ", or install Microsoft's Visual C++ Redistributable" if system.is_windows() else ""
)
_STATIC = ("python", "torch")  # and with them the checks of the GPU that they rest on
_STACK = ("stack.installed", "stack.versions")
# These compile for a long time, come from git, or bring a torch of their own.
_LEFT_TO_THE_USER = (
    flash_attn.NAME, "flash-attn-3", "sageattention", "cut-cross-entropy", "vllm", "unsloth",
    "unsloth-zoo", "kt-kernel", "llmcompressor",
)  # fmt: skip
_ANY_CARD = "H100"
_IMPORT_SECONDS = 600


@dataclass(frozen=True)
class SetUp:
    python: Path
    torch: str
    device: str
    changed: bool
    trainer: str | None = None  # another than ours, with its version
    installer: str | None = None
    seconds: float = 0
    pins: Path | None = None
    notes: tuple[str, ...] = ()

    def describe(self) -> str:
        state = "Set up" if self.changed else "Up to date, so not set up again:"
        held = f"torch {self.torch} and {self.trainer or 'the training stack'}"
        took = f", in {tqdm.format_interval(self.seconds)} with {self.installer}"
        lines = [f"{state} {short_path(self.python)}, with {held}{took if self.changed else ''}"]
        if self.pins:
            lines.append(f"Its versions are in {short_path(self.pins)}: copy that file too.")
        return "\n".join([*lines, *(f"warning: {note}" for note in self.notes)])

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
    began, device = time.monotonic(), choose_device(project, device)
    facts = Facts(project, Options(python=sys.executable, device=device, quick=True))
    if project.other_config:
        facts.plan  # noqa: B018  # raises before anything is installed for a file that is no run
    elif project.words and not scripts_in(project.words):
        raise UserError("that command names no script", "name its trainer's file with --config")
    described = [project.recipe_path] if project.other_config else scripts_in(project.words)
    if (source := next(iter(described), None)) and not source.is_file():
        raise UserError(f"there is no {short_path(source)}", "correct the path")
    file = pins_file(source) if source else None
    adopted = python or named_python(project)
    preferences = Preferences(
        known_good_torch(project),
        whole_stack=True,
        pins=read_pins(file) if file else {},
        moves_to_pins=not adopted,
    )
    with locked(project.state("locks") / "setup", "setting up"):
        python = adopted or str(_own_environment(facts, preferences, force))
        completion = _Completion(project, python, device, preferences, adopted=bool(adopted))
        result = completion.run()
        if project.words:  # what else it needs shows only when it runs
            completion.rehearse()
            result = more if (more := completion.run()).changed else result
        program = facts.trainer.program
        write_setup_record(project, result.python, adopted=bool(adopted), program=program)
        result = completion.concluded(result, file)
    return replace(result, seconds=round(time.monotonic() - began, 1) if result.changed else 0)


def _own_environment(facts: Facts, preferences: Preferences, force: bool) -> Path:
    """One for each variant and trainer, since no two trainers take the same transformers."""
    project, device = facts.project, facts.options.device
    trainer = facts.trainer.name if facts.trainer.program else None
    empty = expecting(trainer, Installed(resumer=trainer and facts.trainer.title))
    plan = _possible(make_plan(_NO_TORCH, survey_machine(facts), empty, preferences))
    assert plan.build is not None
    variant = plan.build.torch.version.local or ("cpu" if device == "cpu" else "default")
    folder = project.root / ".nox" / variant / (trainer or "train")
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
    """Brings one environment from whatever it holds to all that the run needs."""

    def __init__(
        self, project: Project, python: str, device: str, preferences: Preferences, *, adopted: bool
    ):
        self._project, self._python, self._device = project, python, device
        self._preferences, self._adopted = preferences, adopted
        self._release: catalog.Release | None = None
        self._module: str | None = None  # whose import proves a stack that is not our own
        self._observed: list[Need] | None = None

    def rehearse(self) -> None:
        """With a stand-in for a GPU, since only then does a missing package not stop it."""
        card = find_card(_ANY_CARD)
        facts = Facts(
            self._project, Options(python=self._python, for_gpu=card, only=("run.rehearsal",))
        )
        if views := trainings(facts, run_preflight(facts).checks):
            self._observed = [need for view in views for need in view.plan.needs]

    def _needs(self, facts: Facts) -> list[Need]:
        needs = plan.needs if (plan := facts.reading.plan) else self._observed or ()
        return [need for need in needs if need.packages]

    def _unmet(self, facts: Facts) -> list[Need]:
        there = facts.environment.packages
        return [need for need in self._needs(facts) if not there.keys() & {*need.packages}]

    def _facts(self, only: tuple[str, ...], device: str | None = None, quick: bool = True) -> Facts:
        options = Options(
            python=self._python, device=device or self._device, quick=quick, only=only
        )
        return Facts(self._project, options)

    def run(self) -> SetUp:
        Transaction(read_interpreter(self._python)).settle()
        facts = self._facts(_STATIC)
        machine, installed = survey_machine(facts), survey_environment(facts)
        self._release = catalog.trainer_release(facts.trainer.package)
        self._module = self._release.module if self._release else None
        if self._adopted and facts.trainer.source:
            self._module = self._module or facts.trainer.package
        self._preferences = self._with_extras(facts, machine, installed)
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
            keep_for_undo=self._adopted or bool(installed.torch),  # else there was nothing to lose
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
        staged, python = applied.staged, facts.interpreter.executable
        return SetUp(
            python,
            str(staged.plan.build),
            self._device,
            changed=bool(staged.incoming),
            installer=staged.installer,
        )

    def _with_extras(self, facts: Facts, machine: Machine, installed: Installed) -> Preferences:
        packages, trainer, release = facts.environment.packages, facts.trainer, self._release
        pins, unmet = self._preferences.pins, [need.packages[0] for need in self._unmet(facts)]
        ranges = release.extras if release else {}
        extras = [
            as_trainer_asks(name, installed) + ranges.get(name, "")
            for name in unmet
            if name not in _LEFT_TO_THE_USER
        ]
        if release:
            if installed.is_coming and machine.python < pair(release.python):
                raise UserError(
                    f"{trainer.title} needs Python {release.python}, and this is"
                    f" {dotted(machine.python)}",
                    "adopt an environment of a newer Python with --python",
                )
            if installed.is_coming:
                extras.append(f"{trainer.name}=={pins.get(trainer.name, release.version)}")
        if self._module:
            needed = lacking(trainer, facts.reading.plan, packages)
            extras += (line for line in needed if line != trainer.name)
        if not self._adopted:
            held = installed_pins(packages, packages)
            moved = (n for n in pins if n != "torch" and held.get(n) not in (None, pins[n]))
            extras += moved  # the pins themselves are constraints, which may have to give way
        has_flash_attn = flash_attn.NAME in unmet and facts.on_gpu
        return replace(self._preferences, extras=tuple(extras), flash_attn=has_flash_attn)

    def concluded(self, result: SetUp, file: Path | None) -> SetUp:
        """With what the run still lacks, and with its versions in that file."""
        facts = self._facts(())
        packages, trainer = facts.environment.packages, facts.trainer
        notes = [_without(need, facts.environment) for need in self._unmet(facts)]
        if self._project.words and self._observed is None:
            notes.append("the rehearsal did not reach its training, so it may need more packages")
        if file:
            roots = [*stack.STACK, *(name for need in self._needs(facts) for name in need.packages)]
            roots += filter(None, [trainer.package])
            now, pins = installed_pins(packages, roots), self._preferences.pins
            if others := [
                f"{n} {now[n]} for {pins[n]}" for n in pins if now.get(n, pins[n]) != pins[n]
            ]:
                notes.append(f"unlike {short_path(file)}, this has {', '.join(others)}")
            try:
                if now.keys() - pins.keys():
                    write_pins(file, now | pins)
            except OSError as error:
                notes.append(f"cannot write {short_path(file)}: {error.strerror}")
                file = None
        name = str(trainer.source.package) if trainer.source else None
        return replace(result, trainer=name, pins=file, notes=tuple(notes))

    def _plan(self, facts: Facts, machine: Machine, installed: Installed) -> Plan | None:
        fault = first_fault(
            Facts(Project(facts.project.root), facts.options) if facts.project.words else facts
        )
        if fault and self._adopted and fault.code != "torch.missing":
            raise UserError(fault.detail, fault.fix, EXIT_GPU if facts.on_gpu else EXIT_BLOCKED)
        if self._adopted and (refusal := refused_torch(installed)):
            raise UserError(refusal, facts.commands.ours("fix-torch"))
        preferences = self._preferences
        plan = _possible(make_plan(fault, machine, installed, preferences))
        if plan.fetch_torch or not facts.environment.torch:
            return plan
        wanted = [] if self._module else self._stack_requirements(facts, machine, installed)
        if not (fault or wanted or preferences.extras or preferences.flash_attn):
            return None
        return with_additions(plan, wanted, installed, preferences)

    def _stack_requirements(
        self, facts: Facts, machine: Machine, installed: Installed
    ) -> list[str]:
        packages = facts.environment.packages
        missing = stack.missing(packages)
        if not self._adopted and (
            pins := catalog.tested_stack(facts.torch.version, machine.python)
        ):
            pins = {name: self._preferences.pins.get(name, pin) for name, pin in pins.items()}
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
        if self._module:
            alone = Facts(Project(self._project.root), self._facts(_STATIC).options)
            return first_fault(alone) or _import_fault(self._python, self._module)
        static = self._facts(_STATIC + _STACK)
        proof = self._facts(("stack.works",), "cpu", quick=False)
        if (
            self._project.other_config or self._project.words or self._unmet(static)
        ):  # `concluded` names what is lacking
            static, proof = (Facts(Project(f.project.root), f.options) for f in (static, proof))
        return first_fault(static) or first_fault(proof)


def _without(need: Need, environment: Environment) -> str:
    name, python = need.packages[0], environment.interpreter
    if name != flash_attn.NAME:
        return f"{need.name} needs {name}, which setup does not install: the preflight says how"
    build = python.pip_install("--no-build-isolation", name)
    return (
        f"found no prebuilt {name} for torch {environment.torch} and Python"
        f" {dotted(python.version[:2])}: {need.way_out}, or on the GPU's machine compile it, which"
        f" can take an hour, with `{build}`"
    )


def _import_fault(python: str, module: str) -> Finding | None:
    command = [str(read_interpreter(python).executable), "-c", f"import {module}"]
    quiet = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "PYTHONSAFEPATH": "1"}
    if (done := process.run(command, env=quiet, timeout=_IMPORT_SECONDS)).ok:
        return None
    detail = f"importing {module} {done.ending}: {done.tail():.300}"
    fix = "install that trainer as its own manual says, and name its Python with --python"
    return replace(failed("stack.incompatible", detail, fix), id="stack.works")
