"""The report on one screen: a line for each family of checks, and its problems in full."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from gpuready.findings import Finding, Report
from gpuready.report.terminal import Row, fix_of, grouped, in_full, screen, skipped_because

# These are never shortened.
_OWN_ROWS = {"python.version": "python", "run.memory": "memory", "run.time": "time"}
# A family's line is that of its first check, unless it has one of these.
_HEADLINES = ("host.disk", "config.recipe", "data.files")
_LINE = 62


def render(report: Report, *, colour: bool = False) -> str:
    families = grouped(report.checks, _name)
    rows = [row for family in families for row in _rows(family)]
    blocked = [finding for finding in report.checks if finding.blocked_by]
    rows += [
        Row("", "skip", [skipped_because(group)])
        for group in grouped(blocked, lambda finding: finding.blocked_by)
    ]
    # Under --only, all that was asked may be beside the point, and that is then the answer.
    rows = rows or [Row(_name(family[0]), "skip", [family[0].detail]) for family in families]
    return screen(report, report.notes, rows, colour=colour)


def _name(finding: Finding) -> str:
    return _OWN_ROWS.get(finding.id, finding.family)


def _rows(family: Sequence[Finding]) -> Iterator[Row]:
    name = _name(family[0])
    problems = [finding for finding in family if finding.status not in ("pass", "skip")]
    for alike in grouped(problems, lambda finding: (finding.status, finding.code)):
        yield in_full(name, alike)
    # The verdict names every skip. One that has a remedy needs room for it.
    unchecked = [finding for finding in family if finding.status == "skip" and finding.applies]
    for alike in grouped((f for f in unchecked if f.fix), lambda finding: finding.detail):
        yield Row(name, "skip", [alike[0].detail, *fix_of(alike[0])])
    if not problems and not any(finding.fix for finding in unchecked):
        yield from _without_problems(name, family, unchecked)


def _without_problems(
    name: str, family: Sequence[Finding], unchecked: Sequence[Finding]
) -> Iterator[Row]:
    passes = [finding for finding in family if finding.status == "pass"]
    headline = next((f for f in passes if f.id in _HEADLINES), passes[0] if passes else None)
    if headline is None:
        if reason := next((f.detail for f in unchecked if not f.blocked_by), None):
            yield Row(name, "skip", [_shortened(reason)])
    elif headline.id in _OWN_ROWS:
        yield Row(name, "pass", [headline.gist or headline.detail])
    elif name == "gpu" and not family[0].applies and len(passes) == 1:
        return  # the kernels ran on the CPU, which says nothing of a GPU
    else:
        rest = f"; {len(unchecked)} not checked" if unchecked else ""
        text = _shortened(headline.gist or headline.detail, _LINE - len(rest)) + rest
        yield Row(name, "partial" if unchecked else "pass", [text])


def _shortened(text: str, width: int = _LINE) -> str:
    return textwrap.shorten(text, width, placeholder="...").replace(",...", "...") or text[:width]
