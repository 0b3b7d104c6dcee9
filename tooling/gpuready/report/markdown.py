"""The report as Markdown for a public bug report, with private details taken out."""

from __future__ import annotations

import os
import re
from pathlib import Path

from gpuready.base.console import printable
from gpuready.base.version import __version__
from gpuready.findings import Report
from gpuready.report.terminal import describe

_SECRET_VARIABLE = re.compile(r"TOKEN|SECRET|PASSWORD|API_?KEY|CREDENTIAL", re.IGNORECASE)
_REDACTIONS = (
    (re.compile(r"(?<![\w.])(?:/home|/Users|/mnt/[a-z]/Users)/[^/\s]+"), "~"),
    (re.compile(r"(?<=://)[^/\s@]+@"), "REDACTED@"),
    (re.compile(r"\b(?:hf_|gh[pousr]_|github_pat_|sk-)[\w-]{16,}"), "REDACTED"),
    (re.compile(r"(?i)\b((?:token|key|secret|password|signature)=)[^&\s]+"), r"\1REDACTED"),
)


def render(report: Report) -> str:
    lines = [f"### gpuready {__version__} {report.title}: {report.verdict}", ""]
    lines += [_text(report.summary), ""]
    lines += [f"- {_text(note)}" for note in report.notes]
    lines += ["", "| Check | Status | Detail | Fix |", "|---|---|---|---|"]
    for finding in report.checks:
        status = finding.status + (" (ignored)" if finding.ignored else "")
        cells = (finding.id, status, describe(finding), finding.fix or "")
        lines.append(f"| {' | '.join(map(_text, cells))} |")
    return "\n".join(lines)


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= 8:
            text = text.replace(value, "REDACTED")
    if (home := str(Path.home())) != "/":
        text = re.sub(rf"(?<![\w.]){re.escape(home)}\b", "~", text)
    for pattern, replacement in _REDACTIONS:
        text = pattern.sub(replacement, text)
    return text


def _text(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", printable(redact(text)))
    return escaped.replace("\n", "<br>")
