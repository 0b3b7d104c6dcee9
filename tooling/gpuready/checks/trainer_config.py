"""Will another trainer accept its config?"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from gpuready.base.commands import short_path
from gpuready.base.console import plural
from gpuready.checks.framework import check
from gpuready.facts import Facts
from gpuready.findings import Finding, Place, failed, passed, skipped, warned

if TYPE_CHECKING:
    from gpuready.trainers.keys import Misfit
    from gpuready.trainers.schema import Keys
    from gpuready.trainers.trainer import Trainer


def trainer_of(facts: Facts) -> Trainer:
    assert facts.trainer is not None, "the check is for other trainers' configs"
    return facts.trainer


@check("config.recipe", title="The config file can be read")
def readable(facts: Facts) -> Iterable[Finding]:
    trainer, plan = trainer_of(facts), facts.plan
    file, findings = trainer.file, []
    for problem in file.document.problems:
        harmless = problem.kind == "duplicate-key" and not trainer.rejects_repeated_keys
        where = [Place.of(file.path, problem.line)]
        report = warned if harmless else failed
        findings.append(report(f"config.{problem.kind}", problem.detail, problem.fix, where))
    findings += file.problems.values()
    if file[key := trainer.model_key] in (None, ""):
        findings.append(file.fault(key, f"{key} is missing", f"add {key}"))
    tuning = {"full": "every weight", "other": "another adapter"}.get(plan.adapter, plan.adapter)
    guessed = " (--method overrides that)" if trainer.guesses_method else ""
    read = f"{short_path(file.path)} is for {trainer.title}: {plan.method}{guessed}, with {tuning}"
    return findings or [passed(read)]


@check("config.keys", title="The trainer knows every key", needs=["config.recipe"])
def keys(facts: Facts) -> Iterable[Finding]:
    from gpuready.trainers.keys import misfits

    trainer, source = trainer_of(facts), facts.installed_trainer
    parts = {part: trainer.read_keys(source, part) for part in trainer.parts} if source else {}
    installed = bool(parts.get(trainer.parts[0]))
    if not installed:
        parts = {part: trainer.known.parts.get(part, {}) for part in trainer.parts}
    release = f"{trainer.title} {source.version if source and installed else trainer.known.version}"
    if not parts[trainer.parts[0]]:
        return [skipped(f"{release} has no command for {trainer.parts[0]} to take keys from")]
    taken: Keys = {name: key for part in reversed(parts.values()) for name, key in part.items()}
    found = list(misfits(trainer.file.values, taken, check_types=trainer.checks_types))
    if trainer.drops_unknown_keys:  # one that has no value loses nothing
        found = [m for m in found if m.value or (m.fix and m.value is not None)]
    unread = [part for part, keys in parts.items() if not keys]
    doubtful = [m for m in found if unread and m.kind == "key" and not m.fix and len(m.path) == 1]
    findings = [_finding(trainer, m, release, installed) for m in found if m not in doubtful]
    if doubtful:
        names = ", ".join(misfit.key for misfit in doubtful)
        findings.append(skipped(f"{names} may be for {', '.join(unread)}, whose keys are unknown"))
    judged = "" if installed else ", the newest that we know"
    return findings or [passed(f"{plural(len(trainer.file.values), 'key')} of {release}{judged}")]


def _finding(trainer: Trainer, misfit: Misfit, release: str, installed: bool) -> Finding:
    """Another release than the one that we know may well take it."""
    where = [trainer.file.document.place(trainer.file.path, *misfit.path)]
    report = failed if installed else warned
    if misfit.kind == "value":
        detail = f"{release} does not take {misfit.value!r:.60} for {misfit.key}"
        return report("config.bad-value", detail, misfit.fix, where)
    fix = misfit.fix or trainer.remedy_for_key(misfit.key)
    if trainer.drops_unknown_keys:
        return warned("config.unknown-key", f"{release} ignores {misfit.key}", fix, where)
    return report("config.unknown-key", f"{release} rejects {misfit.key}", fix, where)


@check("config.options", title="The trainer takes these settings together", needs=["config.recipe"])
def options(facts: Facts) -> Iterable[Finding]:
    from gpuready.machine.packages import parse_version

    trainer, source = trainer_of(facts), facts.installed_trainer
    known = trainer.known.version
    newer = list(trainer.newer_faults(facts.plan))
    if source is None or source.version < parse_version(known):
        newer = [
            replace(fault, status="warn", detail=f"in {trainer.title} {known}, {fault.detail}")
            for fault in newer
        ]
    return [*trainer.file.side_problems.values(), *trainer.conflicts, *newer] or [
        passed("no two settings are known to clash")
    ]


@check("model.settings", title="The settings suit this model", needs=["model.tokenizer"])
def suits_model(facts: Facts) -> Iterable[Finding]:
    trainer = trainer_of(facts)
    return list(trainer.model_faults(facts.plan, facts.model, facts.tokenizer)) or [
        passed(f"none is known that {trainer.title} refuses for it")
    ]
