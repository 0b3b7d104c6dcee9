"""Carrying out a plan: stage, swap, verify, and go back if anything fails."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from gpuready.base.console import say
from gpuready.base.errors import UserError
from gpuready.facts import Facts
from gpuready.findings import Finding
from gpuready.machine.environment import Environment
from gpuready.machine.interpreter import Interpreter
from gpuready.repair.plan import Plan, Preferences
from gpuready.repair.staging import Staged, Stager
from gpuready.repair.transaction import Transaction

_TRUE = ("1", "true", "yes", "on")


def is_protected(interpreter: Interpreter) -> bool:
    """Whether the system's package manager owns it, and the user has not said to go ahead."""
    allowed = os.environ.get("PIP_BREAK_SYSTEM_PACKAGES", "").lower() in _TRUE
    return interpreter.externally_managed and not allowed


def apply_plan(
    plan: Plan,
    facts: Facts,
    preferences: Preferences,
    *,
    verify: Callable[[], Finding | None],
    keep_for_undo: bool,
) -> tuple[Staged, Finding | None]:
    """With what verification found, in which case all was put back. The plan is of `facts`."""
    environment = facts.environment
    transaction = Transaction(environment.interpreter)
    before = str(environment.torch) if environment.torch else None
    with transaction.locked():
        transaction.recover()
        if Environment(environment.interpreter).packages != environment.packages:
            raise UserError(
                "the environment changed while the plan waited", "run the command again"
            )
        try:
            staged = Stager(facts, transaction.begin(), preferences).stage(plan)
            say("Installing...")
            outgoing = list(_outgoing_files(staged, environment))
            transaction.swap(outgoing, staged.root, before, str(staged.plan.build))
            say("Verifying...")
            failure = verify()
        except BaseException:
            transaction.roll_back()
            raise
        if failure:
            say("Putting the old files back...")
            transaction.roll_back()
        else:
            transaction.commit(keep_for_undo=keep_for_undo)
    return staged, failure


def _outgoing_files(staged: Staged, environment: Environment) -> Iterator[Path]:
    leaving = (*staged.replaced, *staged.removed)
    # NVIDIA's cu12 and cu13 wheels claim the same files, so one that stays keeps its own.
    staying = (package for package in environment.packages.values() if package not in leaving)
    shared = {file for package in staying for file in package.files}
    for package in leaving:
        if not package.files:
            raise UserError(
                f"{package} does not list its files, so it cannot be replaced"
                " safely; nothing was changed",
                "remove it with the tool that installed it, or use a new environment from `setup`",
            )
        yield from (package.site / file for file in package.files if file not in shared)
        yield from package.metadata.rglob("*")
