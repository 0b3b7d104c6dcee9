"""`fix-torch` from end to end: diagnose, plan, ask, apply."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from gpuready.base.commands import short_path
from gpuready.base.console import say, size
from gpuready.base.errors import EXIT_BLOCKED, EXIT_GPU, EXIT_OK, UserError
from gpuready.base.process import quote
from gpuready.catalog.cards import find_card, imagine_driver
from gpuready.checks.preflight import MACHINE_FAMILIES, first_fault
from gpuready.facts import Facts, Options
from gpuready.findings import Finding
from gpuready.machine.driver import Driver, read_driver
from gpuready.machine.environment import Environment
from gpuready.machine.packages import Package
from gpuready.project import Project
from gpuready.repair.apply import apply_plan, is_protected
from gpuready.repair.describe import describe_plan
from gpuready.repair.extensions import find_extensions, loadable, remedy
from gpuready.repair.lockfiles import lock_warnings
from gpuready.repair.plan import Plan, Preferences, beyond_wheels, make_plan
from gpuready.repair.staging import Staged
from gpuready.repair.survey import survey_environment, survey_machine
from gpuready.repair.transaction import Transaction


@dataclass(frozen=True, kw_only=True)
class Request:
    python: str | None = None
    dry_run: bool = False
    yes: bool = False
    keep_version: bool = False
    torch: str | None = None
    verify: str | None = None  # "kernel" unless the machine is imagined
    for_gpu: str | None = None
    for_driver: str | None = None
    device: str = "cuda"


@dataclass(frozen=True)
class Outcome:
    action: str
    reason: str
    text: str
    exit_code: int = EXIT_OK
    torch: str | None = None
    fix: str | None = None
    install: tuple[str, ...] = ()
    remove: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    rolled_back: bool = False
    broken: tuple[str, ...] = ()  # compiled extensions that the new torch cannot load

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "text"}


def known_good_torch(project: Project) -> Version:
    recipe = project.recipe
    return Version(recipe.env.known_good_torch) if recipe else Preferences().known_good


def fix_torch(project: Project, request: Request) -> Outcome:
    return _Repair(project, request).run()


def undo(project: Project, request: Request) -> Outcome:
    facts = Facts(project, Options(python=request.python, device=request.device))
    transaction = Transaction(facts.interpreter)
    nothing = UserError(
        f"there is no repair to undo in {transaction.site}", "name the environment with --python"
    )
    if not transaction.folder.exists():
        raise nothing
    with transaction.locked():
        if not request.dry_run and transaction.recover():
            text = "The last repair was interrupted; its old files are back."
            return Outcome("reinstall", text, text, rolled_back=True)
        if (journal := transaction.last_repair()) is None:
            raise nothing
        reason = (
            f"going back from torch {journal.torch_after} to {journal.torch_before or 'no torch'}"
            if journal.torch_after != journal.torch_before
            else f"going back to the packages that were beside torch {journal.torch_before}"
        )
        if request.dry_run:
            return Outcome(
                "reinstall", reason, f"--undo would be {reason}.", torch=journal.torch_before
            )
        transaction.undo()
    text = f"Restored the environment as it was before the repair, {reason}."
    if transaction.last_repair():
        text += " Run this again to undo the repair before it."
    return Outcome("reinstall", reason, text, torch=journal.torch_before, rolled_back=True)


class _Repair:
    def __init__(self, project: Project, request: Request):
        self.project, self.request = project, request
        self.preferences = Preferences(
            known_good_torch(project), request.torch, request.keep_version
        )
        self.driver = _imagined_driver(request)
        self.launch_kernels = request.verify == "kernel" or not (request.verify or self.driver)
        self.python = request.python

    def facts(self, *, quick: bool, device: str | None = None) -> Facts:
        device = device or self.request.device
        options = Options(
            python=self.python, device=device, quick=quick, only=MACHINE_FAMILIES, every_gpu=True
        )
        return Facts(self.project, options, self.driver)

    def run(self) -> Outcome:
        facts = self.facts(quick=True)
        if isinstance(facts.target_or_error, UserError):
            fault = first_fault(facts)
            if fault and fault.family in ("gpu", "driver"):
                return _cannot(beyond_wheels(fault))
            error = facts.target_or_error
            return _cannot(Plan("cannot", error.message, error.fix), EXIT_BLOCKED)
        say(facts.target_or_error.describe())
        if self.request.dry_run and facts.interpreter.half_changed:
            reason = "a repair was interrupted; its old files will be put back before planning"
            return Outcome("reinstall", reason, f"Plan: {reason}.")
        if not self.request.dry_run and Transaction(facts.interpreter).settle():
            say("An earlier repair was interrupted; its old files are back.")
        facts = self.facts(quick=self.request.dry_run or not self.launch_kernels)
        return self._plan_and_apply(facts)

    def _plan_and_apply(self, facts: Facts) -> Outcome:
        fault = first_fault(facts)
        machine, installed = survey_machine(facts), survey_environment(facts)
        plan = _unless_owned_by_another(
            make_plan(fault, machine, installed, self.preferences), facts
        )
        if plan.action == "cannot":
            return _cannot(plan)
        if plan.action == "none":
            proof = "" if facts.kernels.ran else ", as far as its files show"
            return Outcome(
                "none", plan.reason, f"Nothing to do: {plan.reason}{proof}.", torch=str(plan.build)
            )
        extensions = find_extensions(facts.environment) if plan.fetch_torch else {}
        plan = self._with_costs(plan, facts, {package.name for package in extensions.values()})
        description = describe_plan(plan, installed)
        if self.request.dry_run:
            return _outcome(plan, description)
        say(description)
        self._confirm()
        self.python = str(facts.interpreter.executable)
        working = loadable(facts.interpreter, extensions)
        staged, failure = apply_plan(
            plan, facts, self.preferences, verify=self._verify, keep_for_undo=True
        )
        lost = filter(Path.exists, working - loadable(facts.interpreter, working))
        # The repair may have installed another version of the package.
        now = Environment(facts.interpreter).packages
        broken = [now[name] for name in sorted({extensions[file].name for file in lost})]
        return self._conclude(staged, failure, facts, broken)

    def _with_costs(self, plan: Plan, facts: Facts, extensions: set[str]) -> Plan:
        if not (plan.build and plan.fetch_torch):
            return plan
        warnings = [f"{name} is compiled, and may need rebuilding." for name in sorted(extensions)]
        warnings += lock_warnings([self.project.root, facts.interpreter.prefix.parent], plan.build)
        return replace(plan, costs=(*plan.costs, *warnings))

    def _confirm(self) -> None:
        if self.request.yes:
            return
        if not sys.stdin.isatty():
            raise UserError("there is no terminal to ask on; nothing was changed", "add --yes")
        print("\nGo ahead? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise UserError("not confirmed; nothing was changed")

    def _verify(self) -> Finding | None:
        """Without a GPU, the files are judged and torch must at least run on the CPU."""
        if self.launch_kernels:
            return first_fault(self.facts(quick=False))
        return first_fault(self.facts(quick=True)) or first_fault(
            self.facts(quick=False, device="cpu")
        )

    def _conclude(
        self, staged: Staged, failure: Finding | None, facts: Facts, broken: list[Package]
    ) -> Outcome:
        outcome = replace(
            _outcome(staged.plan, ""),
            install=tuple(f"{package.name}=={package.version}" for package in staged.incoming),
            remove=tuple(package.name for package in staged.removed),
        )
        if failure:
            reason = f"torch {staged.plan.build} failed its check: {failure.detail}"
            fix = (
                failure.fix
                if failure.code == "torch.shadowed"
                else "see `dmesg` for GPU errors, or " * facts.on_gpu
                + "try another build with --torch"
            )
            text = f"Rolled back: {reason}\nThe environment is as it was.\nfix: {fix}"
            return replace(
                outcome, reason=reason, text=text, fix=fix, exit_code=EXIT_GPU, rolled_back=True
            )
        proof = (
            "ran kernels on the GPU"
            if self.launch_kernels
            else "imports, and its files suit the GPU; no GPU kernel was launched"
        )
        on_cpu = () if facts.on_gpu else ("--device", "cpu")
        state = f"torch {staged.plan.build} {'runs on the CPU' if on_cpu else proof}"
        first, last = f"Repaired: {state}.", f"Next: {facts.commands.ours('preflight', *on_cpu)}"
        if names := tuple(package.name for package in broken):
            fix = "; ".join(remedy(facts.interpreter, package) for package in broken)
            first = f"Not finished: {state}, but it cannot load {', '.join(names)}."
            last = f"fix: {fix}"
            outcome = replace(outcome, exit_code=EXIT_BLOCKED, fix=fix, broken=names)
        transaction = Transaction(facts.interpreter)
        lines = [
            first,
            f"To go back: {facts.commands.ours('fix-torch', '--undo')}",
            f"That keeps {size(transaction.undo_size())}. To free it:"
            f" {quote(['rm', '-r', short_path(transaction.folder)])}",
            last,
        ]
        return replace(outcome, text="\n".join(lines))


def _imagined_driver(request: Request) -> Driver | None:
    if not (request.for_gpu or request.for_driver):
        return None
    real = None if request.for_gpu and request.for_driver else read_driver()
    gpus = (find_card(request.for_gpu),) if request.for_gpu else real and real.visible
    version = request.for_driver or (real and real.version)
    if not gpus or not version:
        raise UserError(
            "this machine has no working GPU to complete the description",
            'give both, as in --for-gpu "RTX 4090" --for-driver 550',
        )
    return imagine_driver(gpus, version)


def _unless_owned_by_another(plan: Plan, facts: Facts) -> Plan:
    if plan.action != "reinstall":
        return plan
    interpreter = facts.interpreter
    setup = f"`{facts.project.command('setup')}` makes a separate environment"
    if any(interpreter.prefix.glob("conda-meta/pytorch-[0-9]*.json")):
        remove = quote(["conda", "remove", "--prefix", interpreter.prefix, "pytorch"])
        fix = f"run `{remove}` and then this command again; or {setup}"
        return Plan("cannot", f"{plan.reason}, but conda installed it and must remove it", fix)
    if is_protected(interpreter):
        again = facts.commands.ours("fix-torch")
        fix = f"{setup}; to change this one, run `PIP_BREAK_SYSTEM_PACKAGES=1 {again}`"
        return Plan(
            "cannot", f"{plan.reason}, but the system's package manager owns this Python", fix
        )
    return plan


def _outcome(plan: Plan, text: str) -> Outcome:
    return Outcome(
        plan.action,
        plan.reason,
        text,
        torch=str(plan.build),
        install=tuple(plan.install),
        remove=plan.remove,
        notes=plan.notes + plan.costs,
    )


def _cannot(plan: Plan, exit_code: int = EXIT_GPU) -> Outcome:
    text = f"Nothing was changed: {plan.reason}\nfix: {plan.fix}"
    return Outcome("cannot", plan.reason, text, exit_code, fix=plan.fix)
