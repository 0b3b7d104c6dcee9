"""The report as Markdown for a public bug report, with private details taken out."""

from __future__ import annotations

import re

from gpuready.base.console import printable
from gpuready.base.redaction import redact_all, without_homes
from gpuready.base.version import __version__
from gpuready.findings import Report
from gpuready.report.terminal import describe


def render(report: Report) -> str:
    report = redact_all(report)
    lines = [f"### gpuready {__version__} {report.title}: {report.verdict}", ""]
    lines += [_text(report.summary), ""]
    lines += [f"- {_text(note)}" for note in (*report.notes, *report.details)]
    lines += ["", "| Check | Status | Detail | Fix |", "|---|---|---|---|"]
    for finding in report.checks:
        status = finding.status + (" (ignored)" if finding.ignored else "")
        cells = (finding.id, status, describe(finding), finding.fix or "")
        lines.append(f"| {' | '.join(map(_text, cells))} |")
    return "\n".join(lines)


def _text(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", printable(without_homes(text)))
    return escaped.replace("\n", "<br>")
