"""The report as a short table that fits 80 columns."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tabulate import tabulate

from gpuready.base.console import WIDTH, paint, printable, wrap
from gpuready.base.process import Command
from gpuready.findings import Finding, Report

_MOST_PLACES = 4
_STYLES = {"pass": "green", "warn": "yellow", "fail": "red", "error": "red", "skip": "dim"}


def render(report: Report, *, colour: bool = False) -> str:
    lines = [line for note in report.notes for line in _wrap_note(note)]
    if lines:
        lines.append("")
    lines += [*_table(report, colour), ""]
    verdict = wrap(f"{report.verdict.upper()}: {report.summary}", WIDTH)
    style = "red" if report.exit_code else "yellow" if report.verdict == "skipped" else "green"
    lines += [paint(line, style) if colour else line for line in verdict]
    if report.next_command:
        # Never wrapped, so that it can be pasted.
        lines.append(f"Next: {printable(report.next_command)}")
    return "\n".join(lines)


def table(rows: Sequence[Sequence[str]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, disable_numparse=True)


def describe(finding: Finding) -> str:
    """A finding's code, detail and places in one piece of text."""
    text = f"[{finding.code}] {finding.detail}" if finding.code else finding.detail
    if finding.where:
        places = ", ".join(map(str, finding.where[:_MOST_PLACES]))
        more = ", ..." if len(finding.where) > _MOST_PLACES else ""
        text += f"\nat {places}{more}"
    return text


def _wrap_note(note: str) -> list[str]:
    # A note of several lines is laid out already, like a histogram.
    return printable(note).split("\n") if "\n" in note else wrap(note, WIDTH, "  ")


def _table(report: Report, colour: bool) -> list[str]:
    rows = list(_merge_skips(report.checks))
    name_width = max((len(finding.id) for finding in rows), default=0)
    detail_width = WIDTH - max(name_width, len("check") + 2) - len("status  ") - 4
    cells, below = [], []
    for finding in rows:
        fix = _fix_lines(finding.fix, detail_width)
        if any(len(line) > detail_width for line in fix):
            fix = ["fix: see below"]
            if finding.fix != report.next_command:
                below += ["", f"Fix for {finding.code}: {printable(finding.fix or '')}"]
        text = wrap(describe(finding), detail_width) + fix
        status = finding.status.upper() if finding.blocks() else finding.status
        status = paint(status, _STYLES[finding.status]) if colour else status
        status += "\nignored" if finding.ignored else ""
        cells.append([finding.id, status, "\n".join(text)])
    return [table(cells, ["check", "status", "detail"]), *below]


def _fix_lines(fix: str | None, width: int) -> list[str]:
    if not isinstance(fix, Command):
        return wrap(f"fix: {fix}", width) if fix else []
    # Broken only between words, and with backslashes, so that it still works when pasted.
    lines = ["fix:"]
    for word in re.findall(r"(?:'[^']*'|\S)+", printable(fix)):
        if len(lines[-1]) + len(word) + len("  \\") > width and lines[-1] != "fix:":
            lines[-1] += " \\"
            lines.append(word)
        else:
            lines[-1] += f" {word}"
    return lines


def _merge_skips(findings: Sequence[Finding]) -> Iterator[Finding]:
    """Checks that were skipped for one reason share a row."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.detail if finding.status == "skip" else id(finding), []).append(
            finding
        )
    for first, *rest in groups.values():
        also = f" (so too {', '.join(finding.id for finding in rest)})" if rest else ""
        yield replace(first, detail=first.detail + also)
