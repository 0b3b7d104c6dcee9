"""From findings to one verdict, one cause and the next thing to type."""

from __future__ import annotations

from collections.abc import Sequence

from gpuready.base.console import plural
from gpuready.base.errors import EXIT_BLOCKED, EXIT_GPU, EXIT_OK
from gpuready.base.process import Command
from gpuready.checks.facts import Facts, Options
from gpuready.findings import Finding, Report

_GPU_FAMILIES = ("gpu", "driver", "torch")


def _makes_gpu_unusable(finding: Finding, options: Options) -> bool:
    return options.device == "cuda" and finding.status == "fail" and finding.family in _GPU_FAMILIES


def root_cause(findings: Sequence[Finding], options: Options) -> Finding | None:
    """The one to mend first: what makes the GPU unusable, then any failure, then a warning."""
    blocking = [finding for finding in findings if finding.blocks(options.strict)]
    return min(
        blocking,
        key=lambda f: (
            not _makes_gpu_unusable(f, options),
            f.status == "warn",
            f.status == "error",
        ),
        default=None,
    )


def conclude(
    title: str, facts: Facts, findings: Sequence[Finding], notes: Sequence[str] = ()
) -> Report:
    options = facts.options
    cause = root_cause(findings, options)
    if cause is None:
        verdict, exit_code, summary = "ready", EXIT_OK, _ready_summary(title, facts, findings)
    else:
        verdict, exit_code = "blocked", EXIT_BLOCKED
        if _makes_gpu_unusable(cause, options):
            verdict, exit_code = "no-gpu" if cause.code == "gpu.none" else "gpu-unusable", EXIT_GPU
        others = sum(finding.blocks(options.strict) for finding in findings) - 1
        summary = f"{cause.detail.rstrip('.')}." + (
            f" {others} more to mend after that." if others else ""
        )
    target = facts.target_if_chosen
    return Report(
        title=title,
        verdict=verdict,
        exit_code=exit_code,
        summary=summary + _unchecked(findings, cause is not None),
        checks=tuple(findings),
        cause=cause.code if cause else None,
        next_command=_next(title, facts, cause),
        notes=(*([target.describe()] if target else []), *notes),
        extra={
            "python": target.to_json() if target else None,
            "device": options.device,
            "quick": options.quick,
            "strict": options.strict,
            **facts.extra,
        },
    )


def _ready_summary(title: str, facts: Facts, findings: Sequence[Finding]) -> str:
    partial = facts.options.for_gpu or (title == "preflight" and facts.options.only)
    summary = "nothing failed" if partial else f"nothing failed on {facts.options.device}"
    if ignored := sorted(
        {finding.code for finding in findings if finding.ignored and finding.code}
    ):
        summary += f" but {', '.join(ignored)}, which you ignore"
    if warnings := sum(finding.status == "warn" and not finding.ignored for finding in findings):
        summary += f", with {plural(warnings, 'warning')}"
    if card := facts.options.for_gpu:
        summary += (
            f", with the recipe judged for the {card.name}. That machine itself is not checked"
        )
    if title == "preflight" and facts.options.only:
        return f"{summary}. Only {', '.join(facts.options.only)} was checked."
    if title == "preflight" and facts.project.recipe_path is None:
        return f"{summary}. There is no recipe here, so only the machine was checked."
    return f"{summary}."


def _unchecked(findings: Sequence[Finding], blocked: bool) -> str:
    by_reason: dict[str, list[str]] = {}
    for finding in findings:
        explained = blocked and finding.detail.startswith("follows from")
        if finding.status == "skip" and finding.applies and not explained:
            by_reason.setdefault(finding.detail, []).append(finding.id)
    parts = [
        f"{', '.join(ids) if len(ids) <= 3 else plural(len(ids), 'check')} ({reason})"
        for reason, ids in by_reason.items()
    ]
    return f" Not checked: {'; '.join(parts)}." if parts else ""


def _next(title: str, facts: Facts, cause: Finding | None) -> str | None:
    device: tuple[str, ...] = () if facts.on_gpu else ("--device", "cpu")
    device += tuple(facts.options.cluster.flags) if facts.options.cluster else ()
    if cause is None and facts.options.for_gpu:
        return f"on that machine, run {facts.project.command('all')}"
    if cause is None:
        partial = title != "preflight" or facts.options.quick or facts.options.only
        if partial:
            return facts.command("preflight", *device)
        return facts.command("train" if facts.project.recipe_path else "gpu-check", *device)
    if isinstance(cause.fix, Command):
        return cause.fix
    return f"apply the fix for {cause.code or cause.id}, then run {facts.command(title, *device)}"
