"""From findings to one verdict, one cause and the next thing to type."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gpuready.base.console import plural
from gpuready.base.errors import EXIT_BLOCKED, EXIT_GPU, EXIT_OK, EXIT_UNPROVEN
from gpuready.base.process import Command, quote
from gpuready.facts import Facts, Options
from gpuready.findings import Finding, Report
from gpuready.plan.run_plan import RunPlan
from gpuready.trainers import offered_config

_GPU_FAMILIES = ("gpu", "driver", "torch")
# A run is not ready until its data, its memory and its rehearsal have been judged.
_MUST_BE_JUDGED = (
    "data.files", "data.rows", "data.template", "data.length", "data.tokens", "data.split",
    "data.duplicates", "data.leakage", "run.rehearsal", "run.memory",
)  # fmt: skip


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


def _unproven(findings: Sequence[Finding], ignored: Collection[str]) -> list[Finding]:
    """The questions that had to be answered and were not, but for those that the user left out."""
    return [
        finding
        for finding in findings
        if finding.id in _MUST_BE_JUDGED and finding.status == "skip" and finding.applies
        if not finding.left_out and finding.blocked_by not in ignored
    ]


def _unproven_summary(unproven: Sequence[Finding]) -> str:
    parts = dict.fromkeys(f.id.removeprefix("run.").partition(".")[0] for f in unproven)
    return f"nothing failed, but the {' and the '.join(parts)} could not be judged."


def conclude(
    title: str,
    facts: Facts,
    findings: Sequence[Finding],
    notes: Sequence[str] = (),
    details: Sequence[str] = (),
    ignored: Collection[str] = (),
) -> Report:
    options = facts.options
    cause = root_cause(findings, options)
    unproven = [] if cause else _unproven(findings, ignored)
    if unproven:
        verdict, exit_code, summary = "unproven", EXIT_UNPROVEN, _unproven_summary(unproven)
    elif cause is None:
        verdict, exit_code, summary = "ready", EXIT_OK, _ready_summary(title, facts, findings)
    else:
        verdict, exit_code = "blocked", EXIT_BLOCKED
        if _makes_gpu_unusable(cause, options):
            verdict, exit_code = "no-gpu" if cause.code == "gpu.none" else "gpu-unusable", EXIT_GPU
        others = sum(finding.blocks(options.strict) for finding in findings) - 1
        summary = f"{cause.detail.rstrip('.')}." + (
            f" {plural(others, 'more problem')} to fix." if others else ""
        )
    plan = None if options.every_gpu else facts.reading.plan
    target, plan = facts.target_if_chosen, plan and plan.settled_by(findings)
    figures = {name: value for finding in findings for name, value in finding.figures.items()}
    steps, steps_left = figures.pop("steps", None), figures.pop("steps_left", None)
    for passed_on in ("gradient_checkpointing", "epochs", "lengths"):  # from one check to another
        figures.pop(passed_on, None)
    python = [target.describe()] if target else []
    has_own_row = any(f.id == "python.version" and f.status == "pass" for f in findings)
    return Report(
        title=title,
        verdict=verdict,
        exit_code=exit_code,
        summary=summary + _unchecked(findings, cause is not None) + _own_code(facts, findings),
        checks=tuple(findings),
        cause=cause.code if cause else None,
        next_command=_to_settle(facts, findings, unproven)
        if unproven
        else _next(title, facts, findings, cause),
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
            "plan": plan and plan.to_json(steps, steps_left) | _files(facts, plan, findings),
            **({"estimate": None} if title == "preflight" else {}),
            **figures,
        },
    )


def _files(facts: Facts, plan: RunPlan, findings: Sequence[Finding]) -> dict[str, list[str]]:
    from gpuready.checks.files import files_of

    return files_of(facts, plan, findings)


def _offer(facts: Facts) -> list[str]:
    offered = offered_config(facts.project)
    return [f"To check {offered} too, add {quote(['--config', offered])}"] if offered else []


def _overrides(facts: Facts) -> list[str]:
    """A remedy that is applied to the file does nothing for these keys."""
    keys = dict.fromkeys(item.partition("=")[0].strip() for item in facts.project.overrides)
    return [f"From --set, whatever the file says: {', '.join(keys)}"] if keys else []


def _ready_summary(title: str, facts: Facts, findings: Sequence[Finding]) -> str:
    summary = "nothing failed"
    if facts.options.for_gpu:
        summary += f" for {facts.options.cards}"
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
    if title == "preflight" and not facts.project.has_run:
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


def _start(facts: Facts, findings: Sequence[Finding]) -> str:
    """Never the bare command, if that would write over a run that could be resumed."""
    start = facts.commands.start(facts.plan)
    restart = next((f for f in findings if f.code == "run.starts-again" and not f.ignored), None)
    return f"{restart.fix}; then: {start}" if restart else start


def _to_settle(facts: Facts, findings: Sequence[Finding], unproven: Sequence[Finding]) -> str:
    """A skip that follows from another has the same reason, and that one has the remedy."""
    reasons = {finding.detail for finding in unproven}
    if fix := next((f.fix for f in findings if f.fix and f.detail in reasons), None):
        return fix
    start = quote(words) if (words := facts.project.words) else _start(facts, findings)
    return f"the preflight cannot settle this, so watch the run's first steps yourself: {start}"


def _next(
    title: str, facts: Facts, findings: Sequence[Finding], cause: Finding | None
) -> str | None:
    options, flags = facts.options, facts.options.run_flags
    if cause and isinstance(cause.fix, Command):
        return cause.fix
    steps: tuple[str, ...] = ("--max-steps", str(options.max_steps)) if options.max_steps else ()
    steps += ("--resume",) if options.resume else ()
    judging: tuple[str, ...] = ("--strict",) if options.strict else ()
    judging += () if options.price is None else ("--price", str(options.price))
    judging += ("--prices", options.prices) if options.prices else ()
    if cause:
        again = facts.commands.ours("train" if steps else title, *flags, *steps, *judging)
        return f"apply the fix for {cause.code or cause.id}, then run {again}"
    if title == "preflight" and (offered := offered_config(facts.project)):
        return facts.commands.ours("preflight", "--config", offered, *flags, *judging)
    if title != "preflight" or options.quick or options.only:
        return facts.commands.ours("preflight", *flags, *judging)
    if facts.reading.plan:
        return _start(facts, findings)
    return facts.commands.ours("gpu-check", *Options(device=options.device).run_flags)
