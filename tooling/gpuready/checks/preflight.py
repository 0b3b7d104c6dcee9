"""The preflight: choosing its checks, running them, and its verdict."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from gpuready.base.errors import EXIT_OK, UserError
from gpuready.base.suggestions import suggest
from gpuready.checks import config, host
from gpuready.checks.framework import Check, require_distinct_ids, run_checks, with_prerequisites
from gpuready.checks.machine_checks import MACHINE_CHECKS
from gpuready.checks.user_checks import named_checks
from gpuready.checks.verdict import conclude, root_cause
from gpuready.facts import Facts
from gpuready.findings import Finding, Report
from gpuready.findings.codes import CODES, is_misspelt
from gpuready.workers.messages.observer import VARIABLE as OBSERVER

MACHINE_FAMILIES = ("python", "gpu", "driver", "torch")


def run_preflight(facts: Facts, own_checks: Sequence[Check[Facts]] = ()) -> Report:
    if OBSERVER in os.environ:
        summary = "nothing was checked, since this is inside a rehearsal."
        return Report("preflight", "ready", EXIT_OK, summary, ())
    if facts.project.words:
        return _of_command(facts)
    if facts.options.for_gpu and facts.project.recipe_path is None:
        facts.plan  # noqa: B018  # raises, and offers the config that was probably meant
    if facts.options.prices:
        facts.prices  # noqa: B018  # raises, before any slow check, if they cannot be read
    findings = gather(facts, [*own_checks, *named_checks(facts)])
    if facts.options.cluster and facts.trainer.joins_nodes:
        from gpuready.checks.nodes import check_nodes

        across = check_nodes(facts, root_cause(findings, facts.options))
        findings += [
            replace(finding, ignored=finding.code in _ignored(facts)) for finding in across
        ]
    notes, details, extra = _notes(facts, findings) if facts.project.recipe_path else ([], [], {})
    report = conclude("preflight", facts, findings, notes, details, _ignored(facts))
    return replace(report, extra={**report.extra, **extra})


def _of_command(facts: Facts) -> Report:
    from gpuready.checks import command
    from gpuready.checks.config_checks import BEFORE_A_PLAN, FOR_EACH_TRAINING

    options, ignored = facts.options, _ignored(facts)
    wanted = _select([*BEFORE_A_PLAN, *FOR_EACH_TRAINING], options.only, has_config=True)
    later = with_prerequisites(FOR_EACH_TRAINING, wanted)
    first = with_prerequisites(BEFORE_A_PLAN, wanted | ({"run.rehearsal"} if later else set()))
    findings = run_checks(first, facts, ignored, delays=lambda _: not options.quick)
    views = command.trainings(facts, findings)
    if not root_cause(findings, replace(options, strict=False)):
        findings += command.judge(views, later, ignored)
    facts = views[0] if views else facts
    findings = [f for f in findings if f.id in {*wanted, "run.rehearsal"} or f.blocks()]
    notes, details, extra = _notes(facts, findings)
    notes = [*command.notes(findings), *notes]
    report = conclude("preflight", facts, findings, notes, details, ignored)
    return replace(report, extra={**report.extra, **extra})


def _notes(
    facts: Facts, findings: Sequence[Finding]
) -> tuple[list[str], list[str], dict[str, object]]:
    """Those to show, which help with a problem that was found, and those for `--verbose`.

    Last comes what they add to the JSON.
    """
    from gpuready.checks import cards, data, memory

    notes: list[str] = []
    details: list[str] = []
    lengths = {finding.status for finding in findings if finding.id == data.length.id}
    if lengths & {"pass", "warn", "fail"}:
        (details if lengths == {"pass"} else notes).append(data.length_histogram(facts.data))
    if others := cards.that_fit(facts, findings):
        fits = any(f.id == memory.fits.id and f.status == "pass" for f in findings)
        notes += [others.line] if fits else [others.table]
        details += [others.table] if fits else []
    return notes, details, others.fields if others else {}


def first_fault(facts: Facts) -> Finding | None:
    return root_cause(gather(facts), facts.options)


def gather(facts: Facts, own_checks: Sequence[Check[Facts]] = ()) -> list[Finding]:
    options = facts.options
    checks = _built_in(facts)
    checks += tuple(dict.fromkeys(own_checks))  # one may be both passed in and named in the recipe
    require_distinct_ids(checks, taken=("run.nodes", "run.collective"))
    wanted = _select(checks, options.only, facts.project.recipe_path is not None)
    selected = with_prerequisites(checks, wanted)

    def delays(fault: Finding) -> bool:
        """Nobody needs the data or the weights to ask what would fit."""
        asks_for_fit = options.for_gpu and fault.id in ("data.files", "model.files")
        return not (options.quick or options.only or asks_for_fit)

    findings = run_checks(selected, facts, _ignored(facts), delays=delays)
    if any(finding.id == "data.batches" for finding in findings):
        from gpuready.checks.observed import overrule_scan

        findings = overrule_scan(findings)
    # A check that ran only as a prerequisite is shown only if it is in the way.
    return [f for f in findings if f.id in wanted or f.status in ("fail", "error")]


def _built_in(facts: Facts) -> tuple[Check[Facts], ...]:
    """All those whose inputs the project has."""
    if facts.project.recipe_path is None:
        return (*MACHINE_CHECKS, host.disk_without_config)
    from gpuready.checks import memory
    from gpuready.checks.config_checks import CONFIG_CHECKS

    return tuple(
        memory.weights_fit if item is memory.fits and facts.options.quick else item
        for item in (*MACHINE_CHECKS, *CONFIG_CHECKS)
        if facts.project.loaded or "recipe" not in item.inputs
    )


def _ignored(facts: Facts) -> set[str]:
    for code in facts.options.ignore:
        if is_misspelt(code):
            raise UserError(f"--ignore does not know {code!r}", suggest(code, CODES))
    recipe = facts.project.loaded and facts.project.loaded.recipe
    return {*facts.options.ignore, *(recipe.preflight.ignore if recipe else ())}


def _select(checks: Sequence[Check[Facts]], only: Sequence[str], has_config: bool) -> set[str]:
    """`only` holds families or whole ids."""
    checks = [item for item in checks if has_config or item is not config.valid]
    if not only:
        return {item.id for item in checks}
    from gpuready.checks.config_checks import CONFIG_CHECKS

    every = [item.id for item in (*MACHINE_CHECKS, *CONFIG_CHECKS, *checks)]
    families = list(dict.fromkeys(name.partition(".")[0] for name in every))
    wanted: set[str] = set()
    for name in only:
        if name not in families and name not in every:
            raise UserError(f"--only does not know {name!r}", suggest(name, families))
        if not (
            found := {item.id for item in checks if name in (item.id, item.id.partition(".")[0])}
        ):
            if has_config:
                raise UserError(f"--only {name} does not apply to this config", "leave it out")
            raise UserError(
                f"--only {name} needs a config, and there is none here", "name one with --config"
            )
        # The real batches come from the rehearsal, and `--only data` must work without torch.
        wanted |= found - {"data.batches"} if name == "data" else found
    return wanted
