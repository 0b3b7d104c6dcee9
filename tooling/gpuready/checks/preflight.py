"""The preflight: its checks in the order that their causes are mended, and its verdict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpuready.base.errors import UserError
from gpuready.base.suggestions import suggest
from gpuready.checks import (
    config,
    corpus,
    data,
    driver,
    gpu,
    health,
    host,
    libraries,
    memory,
    model,
    output,
    proof,
    python,
    rehearsal,
    safety,
    stack,
    steps,
    targets,
    torch,
    trainer_config,
    trainer_data,
    trainer_rehearsal,
    trainer_stack,
    triton,
    variables,
)
from gpuready.checks.facts import Facts
from gpuready.checks.framework import Check, require_distinct_ids, run_checks, with_prerequisites
from gpuready.checks.user_checks import named_checks
from gpuready.checks.verdict import conclude, root_cause
from gpuready.findings import Finding, Report
from gpuready.findings.codes import CODES, is_misspelt

MACHINE_CHECKS: tuple[Check[Facts], ...] = (
    python.version,
    gpu.present,
    driver.status,
    gpu.visible,
    health.health,
    gpu.free,
    torch.installed,
    variables.allocator_settings,
    torch.build,
    torch.arch,
    libraries.files,
    libraries.libraries,
    torch.companions,
    torch.nccl,
    proof.imports,
    proof.kernel,
    stack.installed,
    stack.versions,
    stack.bitsandbytes,
    triton.compiler,
    proof.stack_works,
    host.shared_memory,
)
RECIPE_CHECKS: tuple[Check[Facts], ...] = (
    config.recipe,
    config.suits_gpu,
    model.files,
    model.precision,
    model.context,
    targets.match,
    model.tokenizer,
    model.template,
    output.usable,
    host.disk,
    host.memory,
    data.files,
    data.fresh,
    data.rows,
    data.rendering,
    data.length,
    data.tokens,
    steps.enough,
    data.duplicates,
    data.leakage,
    safety.probes,
    corpus.threshold,
    corpus.agreement,
    rehearsal.runs,
    memory.fits,
)
# For another trainer's config. Its stack takes the place of ours.
_TRAINER_STACK = {item.id: item for item in trainer_stack.CHECKS}
TRAINER_CHECKS: tuple[Check[Facts], ...] = (
    trainer_config.readable,
    *(_TRAINER_STACK.get(item.id, item) for item in MACHINE_CHECKS),
    trainer_config.keys,
    trainer_config.options,
    trainer_data.settings,
    config.suits_gpu,
    model.files,
    trainer_stack.knows_model,
    model.precision,
    model.context,
    targets.match,
    model.tokenizer,
    trainer_config.suits_model,
    *trainer_data.CHECKS,
    steps.enough_for_trainer,
    host.disk,
    host.memory,
    trainer_rehearsal.runs,
    memory.fits_for_trainer,
)
MACHINE_FAMILIES = ("python", "gpu", "driver", "torch")


def run_preflight(facts: Facts, own_checks: Sequence[Check[Facts]] = ()) -> Report:
    if facts.options.for_gpu and facts.project.recipe_path is None:
        facts.project.require_recipe()
    findings = gather(facts, [*own_checks, *named_checks(facts)])
    if facts.options.cluster and not facts.trainer:
        from gpuready.checks.nodes import check_nodes

        across = check_nodes(facts, root_cause(findings, facts.options))
        findings += [
            replace(finding, ignored=finding.code in _ignored(facts)) for finding in across
        ]
    measured = any(
        f.id == data.length.id and f.status in ("pass", "warn", "fail") for f in findings
    )
    notes = [(trainer_data if facts.trainer else data).length_histogram(facts)] if measured else []
    return conclude("preflight", facts, findings, notes)


def first_fault(facts: Facts) -> Finding | None:
    return root_cause(gather(facts), facts.options)


def gather(facts: Facts, own_checks: Sequence[Check[Facts]] = ()) -> list[Finding]:
    options = facts.options
    checks = MACHINE_CHECKS + (
        RECIPE_CHECKS if facts.project.recipe_path else (host.disk_without_recipe,)
    )
    if facts.project.other_config:
        checks = TRAINER_CHECKS
    if options.quick:
        checks = tuple(memory.weights_fit if c.id == memory.fits.id else c for c in checks)
    checks += tuple(dict.fromkeys(own_checks))  # one may be both passed in and named in the recipe
    require_distinct_ids(checks, taken=("run.nodes", "run.collective"))
    wanted = _select(checks, options.only, facts.project.recipe_path is not None)
    for code in options.ignore:
        if is_misspelt(code):
            raise UserError(f"--ignore does not know {code!r}", suggest(code, CODES))
    selected = with_prerequisites(checks, wanted)
    findings = run_checks(selected, facts, _ignored(facts))
    # A check that ran only as a prerequisite is shown only if it is in the way.
    return [f for f in findings if f.id in wanted or f.status in ("fail", "error")]


def _ignored(facts: Facts) -> set[str]:
    recipe = facts.recipe_if_any
    return {*facts.options.ignore, *(recipe.preflight.ignore if recipe else ())}


def _select(checks: Sequence[Check[Facts]], only: Sequence[str], has_config: bool) -> set[str]:
    """`only` holds families or whole ids."""
    every = [item.id for item in (*MACHINE_CHECKS, *RECIPE_CHECKS, *TRAINER_CHECKS, *checks)]
    families = list(dict.fromkeys(name.partition(".")[0] for name in every))
    wanted = set() if only else {item.id for item in checks}
    for name in only:
        if name not in families and name not in every:
            raise UserError(f"--only does not know {name!r}", suggest(name, families))
        if not (
            found := {item.id for item in checks if name in (item.id, item.id.partition(".")[0])}
        ):
            if has_config:
                raise UserError(f"--only {name} does not apply to this config", "leave it out")
            raise UserError(
                f"--only {name} needs a recipe, and there is none here", "name one with --config"
            )
        wanted |= found
    return wanted
