"""From findings to one verdict, one cause and the next thing to type."""

from __future__ import annotations

from collections.abc import Sequence

from gpuready.base.console import plural
from gpuready.base.errors import EXIT_BLOCKED, EXIT_GPU, EXIT_OK
from gpuready.base.process import Command, quote
from gpuready.checks.commands import command_for, trainer_command
from gpuready.facts import Facts, Options
from gpuready.findings import Finding, Report

_GPU_FAMILIES = ("gpu", "driver", "torch")


def _makes_gpu_unusable(finding: Finding, options: Options) -> bool:
    return options.device == "cuda" and finding.status == "fail" and finding.family in _GPU_FAMILIES


def root_cause(findings: Sequence[Finding], options: Options) -> Finding | None:
    """The one to fix first: what makes the GPU unusable, then any failure, then a warning."""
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
    title: str,
    facts: Facts,
    findings: Sequence[Finding],
    notes: Sequence[str] = (),
    details: Sequence[str] = (),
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
            f" {plural(others, 'more problem')} to fix." if others else ""
        )
    target, plan = facts.target_if_chosen, None if options.every_gpu else facts.plan_if_any
    figures = {name: value for finding in findings for name, value in finding.figures.items()}
    steps = figures.pop("steps", None)
    python = [target.describe()] if target else []
    has_own_row = any(f.id == "python.version" and f.status == "pass" for f in findings)
    return Report(
        title=title,
        verdict=verdict,
        exit_code=exit_code,
        summary=summary + _unchecked(findings, cause is not None) + _own_code(facts, findings),
        checks=tuple(findings),
        cause=cause.code if cause else None,
        next_command=_next(title, facts, cause),
        notes=(
            *([f"Plan: {plan.describe()}"] if plan and title == "preflight" else []),
            *([] if has_own_row else python),
            *_overrides(facts),
            *(_offer(facts) if title == "preflight" and cause else ()),
            *notes,
        ),
        details=(*(python if has_own_row else []), *details),
        extra={
            "python": target.to_json() if target else None,
            "device": options.device,
            "quick": options.quick,
            "strict": options.strict,
            "plan": plan.to_json(steps) if plan else None,
            **({"estimate": None} if title == "preflight" else {}),
            **figures,
        },
    )


def _offer(facts: Facts) -> list[str]:
    offered = facts.project.offered_config
    return [f"To check {offered} too, add {quote(['--config', offered])}"] if offered else []


def _overrides(facts: Facts) -> list[str]:
    """A remedy that is applied to the file does nothing for these keys."""
    keys = dict.fromkeys(item.partition("=")[0].strip() for item in facts.project.overrides)
    return [f"From --set, whatever the file says: {', '.join(keys)}"] if keys else []


def _ready_summary(title: str, facts: Facts, findings: Sequence[Finding]) -> str:
    summary = "nothing failed"
    if facts.options.for_gpu:
        summary += f" for {_cards(facts.options)}"
    elif title != "preflight" or not facts.options.only:
        summary += f" on {facts.options.device}"
    if ignored := sorted(
        {finding.code for finding in findings if finding.ignored and finding.code}
    ):
        summary += f" but {', '.join(ignored)}, which you ignore"
    if warnings := sum(finding.status == "warn" and not finding.ignored for finding in findings):
        summary += f", with {plural(warnings, 'warning')}"
    if facts.options.for_gpu:
        summary += ". That machine itself is not checked"
    if title == "preflight" and facts.options.only:
        return f"{summary}. Only {', '.join(facts.options.only)} was checked."
    if title == "preflight" and facts.project.recipe_path is None:
        return f"{summary}. There is no recipe here, so only the machine was checked."
    return f"{summary}."


def _unchecked(findings: Sequence[Finding], blocked: bool) -> str:
    by_reason: dict[str, list[str]] = {}
    for finding in findings:
        explained = blocked and finding.blocked_by
        if finding.status == "skip" and finding.applies and not explained:
            by_reason.setdefault(finding.detail, []).append(finding.id)
    parts = [f"{', '.join(ids)} ({reason})" for reason, ids in by_reason.items()]
    return f" Not checked: {'; '.join(parts)}." if parts else ""


def _own_code(facts: Facts, findings: Sequence[Finding]) -> str:
    """Someone who asks for `--quick` on a stranger's project may expect that none of it runs."""
    ran = any(f.id == "safety.probes" and f.status != "skip" for f in findings)
    safety = facts.recipe.safety if ran and facts.options.quick else None
    return f" --quick still ran the recipe's guard, {safety.guard}." if safety else ""


def _cards(options: Options) -> str:
    assert options.for_gpu is not None
    return (f"{options.gpu_count}x " if options.gpu_count else "") + options.for_gpu.name


def run_flags(options: Options) -> tuple[str, ...]:
    """Those that make another command judge or start the same run."""
    if options.for_gpu:
        flags: tuple[str, ...] = ("--for-gpu", _cards(options))
    else:
        flags = () if options.device == "cuda" else ("--device", "cpu")
    flags += tuple(options.cluster.flags) if options.cluster else ()
    return flags + (("--ignore", ",".join(options.ignore)) if options.ignore else ())


def _next(title: str, facts: Facts, cause: Finding | None) -> str | None:
    options, flags = facts.options, run_flags(facts.options)
    if cause and isinstance(cause.fix, Command):
        return cause.fix
    steps = ("--max-steps", str(options.max_steps)) if options.max_steps else ()
    judging: tuple[str, ...] = ("--strict",) if options.strict else ()
    judging += () if options.price is None else ("--price", str(options.price))
    if cause:
        again = command_for(facts, "train" if steps else title, *flags, *steps, *judging)
        return f"apply the fix for {cause.code or cause.id}, then run {again}"
    if title == "preflight" and (offered := facts.project.offered_config):
        return command_for(facts, "preflight", "--config", offered, *flags, *judging)
    if title != "preflight" or options.quick or options.only:
        return command_for(facts, "preflight", *flags, *judging)
    if facts.trainer:
        start = trainer_command(facts)
        if options.for_gpu:
            check = facts.project.command("preflight", elsewhere=True)
            return f"on that machine, run {check}, then {start}"
        return start
    if options.for_gpu:
        return f"on that machine, run {facts.project.command('all', elsewhere=True)}"
    if facts.project.recipe_path:
        return command_for(facts, "train", *flags)
    return command_for(facts, "gpu-check", *run_flags(Options(device=options.device)))
