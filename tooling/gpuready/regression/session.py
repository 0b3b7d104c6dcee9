"""One regression, from building the engine to the verdict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from gpuready.base import process
from gpuready.base.commands import short_path
from gpuready.base.console import plural
from gpuready.base.errors import EXIT_BLOCKED, EXIT_GPU, EXIT_OK, UserError
from gpuready.base.files import atomic_write, discard_report
from gpuready.checks.framework import run_checks
from gpuready.engine.build import build
from gpuready.engine.models import TINY
from gpuready.engine.record import Run
from gpuready.engine.runner import Engine
from gpuready.findings import Finding, Report, skipped
from gpuready.machine.target import choose_target
from gpuready.project import Project
from gpuready.regression import baseline, checks, cuda, history, suite
from gpuready.regression.adapter import TIMEOUT, Adapter
from gpuready.regression.compare import Comparison
from gpuready.regression.fixtures import CannotJudge, open_fixture
from gpuready.regression.native import Native
from gpuready.regression.other_engines import open_adapter
from gpuready.report import html
from gpuready.telemetry.thresholds import read_thresholds

_GPU_CAUSES = ("cuda.no-gpu", "cuda.init-failed")
_HISTORY_SHOWN = 60


@dataclass
class _Outcome:
    project: Project
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    models: list[dict[str, Any]] = field(default_factory=list)

    def judge(self, adapter: Adapter) -> None:
        wanted = [*checks.CHECKS, *([checks.quantization] if adapter.is_export else [])]
        findings = run_checks(wanted, adapter)
        self.findings += [replace(f, detail=f"{adapter.name}: {f.detail}") for f in findings]
        if findings[0].status == "pass":
            self.measured(adapter.name, adapter.quant, adapter.timed.run, adapter.comparisons)

    def measured(
        self, model: str, quant: str | None, run: Run | None, comparisons: Sequence[Comparison]
    ) -> None:
        entries = history.record(self.project, model, quant, run) if run else []
        errors = [
            {
                "label": comparison.label,
                "squared_error": comparison.squared_error,
                "kl": comparison.kl,
                "kl_limit": comparison.limits.kl,
                "excused": comparison.limits.excused,
                "kl_by_position": comparison.kls,
                "differing": comparison.differing,
            }
            for comparison in _worth_keeping(comparisons)
        ]
        self.models.append(
            {
                "name": model,
                "decode": msgspec.to_builtins(run and run.stage),
                "errors": errors,
                "history": msgspec.to_builtins(entries[-_HISTORY_SHOWN:]),
            }
        )


def _worth_keeping(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Of the many long runs of the suite, only those that failed and each format's worst."""
    usable = [comparison for comparison in comparisons if not comparison.unusable]
    long = sorted((c for c in usable if c.positions == suite.POSITIONS), key=lambda c: c.kl)
    worst = {comparison.label.split()[0]: comparison for comparison in long}.values()
    return [c for c in usable if c.positions != suite.POSITIONS or c.fault or c in worst]


def regress(
    project: Project,
    *,
    backend: str,
    python: process.Argument | None = None,
    model: str | None = None,
    require_gpu: bool = False,
    engine: str | None = None,
    save_baseline: bool = False,
    against: str | None = None,
    page: Path | None = None,
    sources: Path | None = None,
) -> Report:
    """Judge our engine on the tiny model and on `model` (by default the recipe's `engine.model`),
    or judge the other `engine`. The report is also written to an HTML `page`."""
    page = page or project.state("regression") / f"{backend}.html"
    discard_report(page)
    if engine and (backend == "cuda" or save_baseline or against):
        raise UserError(
            "another engine gets only the CPU checks, with no baseline",
            "leave out --backend cuda, --save-baseline and --against",
        )
    if require_gpu and backend != "cuda":
        raise UserError("--require-gpu means nothing on the CPU", "add --backend cuda")
    recipe = project.recipe
    thresholds = read_thresholds(recipe)
    named = model or (recipe.engine.model if recipe else None)
    real = None if named == TINY else named
    outcome = _Outcome(project)
    replacing_it = save_baseline and not against
    kept = None if engine or replacing_it else baseline.find(project, backend, against)

    ours: Engine | None = None
    if engine:
        outcome.judge(open_adapter(engine, project, model, thresholds))
        outcome.notes.append(f"Engine: {engine}")
    elif backend == "cuda":
        facts = cuda.CudaFacts(project, thresholds, real, require_gpu, sources, kept)
        ours = _judge_cuda(outcome, facts)
    else:
        ours = Engine(build(project, sources=sources).path, timeout=TIMEOUT)
        target = choose_target(project, str(python) if python else None)
        outcome.notes.append(target.describe())
        for name in filter(None, (TINY, real)):
            try:
                fixture = open_fixture(project, name)
            except CannotJudge as reason:
                left_out = skipped(str(reason))
                outcome.findings.append(
                    replace(left_out, id=checks.oracle.id, title=checks.oracle.title)
                )
                continue
            outcome.judge(Native(ours, fixture, thresholds, target.interpreter, kept))

    if save_baseline:
        sound = ours and not any(finding.blocks() for finding in outcome.findings)
        if ours and sound:
            baseline.save(project, ours)
        outcome.notes.append(
            f"Baseline: {'saved' if sound else 'not saved: this build is unproven'}"
        )
    report = _report(outcome, backend, page)
    atomic_write(page, html.render(report))
    return report


def _judge_cuda(outcome: _Outcome, facts: cuda.CudaFacts) -> Engine | None:
    """Returns the engine if it ran on a device."""
    outcome.findings += cuda.run(facts)
    ran = any(f.id == "cuda.resident" and f.status == "pass" for f in outcome.findings)
    for name, comparisons in facts.comparisons.items():
        timed = facts.probe.run if ran and name == TINY else None
        outcome.measured(name, facts.tiny.quant, timed, comparisons)
    return facts.device if ran else None


def _report(outcome: _Outcome, backend: str, page: Path) -> Report:
    findings = outcome.findings
    blocking = [finding for finding in findings if finding.blocks()]
    unanswered = [finding for finding in findings if finding.status == "skip" and finding.applies]
    count = plural(sum(finding.status == "pass" for finding in findings), "check")
    cause, fix, exit_code = None, None, EXIT_OK
    if blocking:
        cause, fix = blocking[0].code, blocking[0].fix
        exit_code = EXIT_GPU if cause in _GPU_CAUSES else EXIT_BLOCKED
        verdict, summary = "failed", f"{_ids(blocking)} did not pass"
    elif unanswered:
        reasons = "; ".join(dict.fromkeys(finding.detail for finding in unanswered))
        fix = unanswered[0].fix
        verdict, summary = "skipped", f"{count} passed, but not {_ids(unanswered)}: {reasons}"
    else:
        answered = {finding.id for finding in findings if finding.status != "skip"}
        never = [finding for finding in findings if finding.id not in answered]
        verdict = "passed"
        summary = f"{count} passed" + (f"; not checked: {_ids(never)}" if never else "")
    return Report(
        title=f"{backend} regression",
        verdict=verdict,
        exit_code=exit_code,
        summary=summary,
        checks=tuple(findings),
        cause=cause,
        next_command=fix if isinstance(fix, process.Command) else None,
        notes=(*outcome.notes, f"Page: {short_path(page)}"),
        extra={"backend": backend, "page": str(page), "models": outcome.models},
    )


def _ids(findings: Sequence[Finding]) -> str:
    return ", ".join(dict.fromkeys(finding.id for finding in findings))
