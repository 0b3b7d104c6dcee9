"""`setup`: an environment with all that the run needs, and a torch that suits it and the GPU."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gpuready.base.commands import short_path
from gpuready.base.console import say
from gpuready.base.errors import EXIT_BLOCKED, EXIT_GPU, UserError
from gpuready.base.files import locked
from gpuready.catalog.cards import find_card
from gpuready.checks.command import trainings
from gpuready.checks.preflight import first_fault, run_preflight
from gpuready.facts import Facts, Options
from gpuready.findings import failed
from gpuready.machine.interpreter import read_interpreter
from gpuready.machine.stack import STACK
from gpuready.machine.target import named_python, write_setup_record
from gpuready.observe.command import scripts_in
from gpuready.plan.run_plan import Need
from gpuready.project import Project
from gpuready.repair.apply import apply_plan, is_protected
from gpuready.repair.fix_torch import known_good_torch
from gpuready.repair.pins import installed_pins, pins_file, read_pins, record_pins
from gpuready.repair.plan import (
    Installed,
    Plan,
    Preferences,
    make_plan,
    refused_torch,
    with_additions,
)
from gpuready.repair.requirements import (
    stack_requirements,
    still_lacking,
    trainer_module,
    unmet,
    with_extras,
)
from gpuready.repair.survey import expecting, survey_environment, survey_machine
from gpuready.repair.transaction import Transaction
from gpuready.repair.verify import rolled_back, verify
from gpuready.repair.virtualenv import virtualenv

_WITHOUT_GPU = ("gpu.none", "gpu.other-vendor")
_NO_TORCH = failed("torch.missing", "there is no torch yet", None)
_STATIC = ("python", "torch")  # and with them the checks of the GPU that they rest on
_ANY_CARD = "H100"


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
    pins = read_pins(file) if file else {}
    preferences = Preferences(
        known_good_torch(project), whole_stack=True, pins=pins, adopted=bool(adopted)
    )
    with locked(project.state("locks") / "setup", "setting up"):
        python = adopted or str(virtualenv(_own_folder(facts, preferences), anew=force))
        options = Options(python=python, device=device, quick=True, only=_STATIC)
        result, observed = _complete(project, options, preferences, ()), None
        if project.words:  # what else it needs shows only when it runs
            observed = _rehearsed_needs(project, python)
            more = _complete(project, options, preferences, observed or ())
            result = more if more.changed else result
        program = facts.trainer.program
        write_setup_record(project, result.python, adopted=bool(adopted), program=program)
        result = _concluded(result, Facts(project, options), observed, file)
    return replace(result, seconds=round(time.monotonic() - began, 1) if result.changed else 0)


def _own_folder(facts: Facts, preferences: Preferences) -> Path:
    """One for each variant and trainer, since no two trainers take the same transformers."""
    trainer = facts.trainer.name if facts.trainer.program else None
    empty = expecting(trainer, Installed(resumer=trainer and facts.trainer.title))
    plan = _possible(make_plan(_NO_TORCH, survey_machine(facts), empty, preferences))
    assert plan.build is not None
    variant = plan.build.torch.version.local or ("default" if facts.on_gpu else "cpu")
    return facts.project.root / ".nox" / variant / (trainer or "train")


def _possible(plan: Plan) -> Plan:
    if plan.action == "cannot":
        raise UserError(plan.reason, plan.fix, EXIT_GPU)
    return plan


def _complete(
    project: Project, options: Options, preferences: Preferences, observed: Sequence[Need]
) -> SetUp:
    """Bring one environment from whatever it holds to all that the run needs."""
    Transaction(read_interpreter(str(options.python))).settle()
    facts = Facts(project, options)
    installed = survey_environment(facts)
    preferences = with_extras(preferences, _needs(facts, observed), facts, installed)
    python = facts.interpreter.executable
    if (plan := _plan(preferences, facts, installed)) is None:
        return SetUp(python, str(facts.torch), options.device, changed=False)
    if is_protected(facts.interpreter):
        raise UserError(
            f"the system's package manager owns {python}",
            "leave out --python to get a separate environment, or set PIP_BREAK_SYSTEM_PACKAGES=1",
        )
    for note in plan.notes:
        say(note)
    check = partial(verify, facts, trainer_module(facts, preferences))
    can_lose = preferences.adopted or bool(installed.torch)
    staged, failure = apply_plan(plan, facts, preferences, verify=check, keep_for_undo=can_lose)
    if failure:
        raise rolled_back(failure, facts)
    torch, changed = str(staged.plan.build), bool(staged.incoming)
    return SetUp(python, torch, options.device, changed, installer=staged.installer)


def _plan(preferences: Preferences, facts: Facts, installed: Installed) -> Plan | None:
    project = facts.project
    fault = first_fault(Facts(Project(project.root), facts.options) if project.words else facts)
    if fault and preferences.adopted and fault.code != "torch.missing":
        raise UserError(fault.detail, fault.fix, EXIT_GPU if facts.on_gpu else EXIT_BLOCKED)
    if preferences.adopted and (refusal := refused_torch(installed)):
        raise UserError(refusal, facts.commands.ours("fix-torch"))
    plan = _possible(make_plan(fault, survey_machine(facts), installed, preferences))
    if plan.fetch_torch or not facts.environment.torch:
        return plan
    wanted = stack_requirements(preferences, facts, installed)
    if not (fault or wanted or preferences.extras or preferences.flash_attn):
        return None
    return with_additions(plan, wanted, installed, preferences)


def _needs(facts: Facts, observed: Sequence[Need]) -> Sequence[Need]:
    return plan.needs if (plan := facts.reading.plan) else observed


def _rehearsed_needs(project: Project, python: str) -> list[Need] | None:
    """With a stand-in for a GPU, since only then does a missing package not stop the script."""
    options = Options(python=python, for_gpu=find_card(_ANY_CARD), only=("run.rehearsal",))
    facts = Facts(project, options)
    views = trainings(facts, run_preflight(facts).checks)
    return [need for view in views for need in view.plan.needs] if views else None


def _concluded(
    result: SetUp, facts: Facts, observed: list[Need] | None, file: Path | None
) -> SetUp:
    """With what the run still lacks, and with its versions in that file."""
    needs, trainer = _needs(facts, observed or ()), facts.trainer
    notes = [still_lacking(need, facts) for need in unmet(needs, facts)]
    if facts.project.words and observed is None:
        notes.append("the rehearsal did not reach its training, so it may need more packages")
    if file:
        roots = [*STACK, *(name for need in needs for name in need.packages), trainer.package]
        now = installed_pins(facts.environment.packages, filter(None, roots))
        try:
            notes += record_pins(file, now)
        except OSError as error:
            notes.append(f"cannot write {short_path(file)}: {error.strerror}")
            file = None
    name = str(trainer.source.package) if trainer.source else None
    return replace(result, trainer=name, pins=file, notes=tuple(notes))
