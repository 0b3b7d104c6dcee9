"""The preflight of a command of the user's own: the rehearsal, and then each of its trainings."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from gpuready.checks.framework import Check, run_checks, standing_alone
from gpuready.facts import Facts
from gpuready.findings import Finding

_FOR_EACH = ("run.memory", "run.time")
_MOST_LINES = 8


def trainings(facts: Facts, findings: Sequence[Finding]) -> list[Facts]:
    """Those that were seen far enough to have a plan."""
    if not any("rehearsal" in finding.figures for finding in findings):
        return []
    every = facts.observation.trainings
    return [
        facts.of_training(n)
        for n, seen in enumerate(every)
        if "batches" in seen and "steps" in seen
    ]


def judge(
    views: Sequence[Facts], checks: Sequence[Check[Facts]], ignore: Collection[str]
) -> Iterator[Finding]:
    """The first training gets every finding. Others add their problems, memory and time."""
    said: set[tuple[str, str]] = set()
    for number, view in enumerate(views, 1):
        for finding in run_checks(standing_alone(checks), view, ignore):
            is_new = (finding.id, finding.detail) not in said
            said.add((finding.id, finding.detail))
            finding = replace(finding, fix=finding.fix and view.trainer.reword(finding.fix))
            if number == 1:
                yield finding
            elif is_new and (finding.id in _FOR_EACH or finding.status not in ("pass", "skip")):
                detail, gist = (f"training {number}: {t}" for t in (finding.detail, finding.gist))
                yield replace(finding, detail=detail, gist=gist, figures={})


def notes(findings: Sequence[Finding]) -> list[str]:
    shown = {"stack.installed": "Packages", "data.batches": "Batches", "run.effects": "Effects"}
    passes = {f.id: f.detail for f in reversed(findings) if f.status == "pass"}
    lines = [f"{title}: {passes[name]}" for name, title in shown.items() if name in passes]
    later = (f for f in findings if f.status == "pass" and f.detail.startswith("training "))
    lines += [finding.gist[0].upper() + finding.gist[1:] for finding in later if finding.gist]
    for seen in (f.figures["rehearsal"] for f in findings if "rehearsal" in f.figures):
        if seen["substituted"]:
            lines.append(f"Rehearsed without: {', '.join(seen['substituted'])}")
        if "the end" in seen["reached"] and (unreached := seen["unreached_lines"]):
            more = ", ..." if unreached[_MOST_LINES:] else ""
            lines.append(f"Never ran: {', '.join(unreached[:_MOST_LINES])}{more}")
    return lines
