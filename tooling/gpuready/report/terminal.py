"""The report as a table that fits 80 columns."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuready.base import system
from gpuready.base.console import WIDTH, paint, plural, printable, wrap
from gpuready.base.process import Command
from gpuready.findings import Finding, Report

_MOST_PLACES = 4
_STYLES = {"pass": "green", "warn": "yellow", "fail": "red", "error": "red"}


class Row(NamedTuple):
    name: str
    status: str
    paragraphs: Sequence[str]  # a Command among them stays one that can be pasted


def render(report: Report, *, colour: bool = False) -> str:
    """Every check, and every note."""
    return screen(report, (*report.notes, *report.details), _rows(report.checks), colour=colour)


def screen(report: Report, notes: Iterable[str], rows: Iterable[Row], *, colour: bool) -> str:
    lines = [line for note in notes for line in _wrap_note(note)]
    if lines:
        lines.append("")
    lines += [*_lay_out(list(rows), colour), ""]
    verdict = wrap(f"{report.verdict.upper()}: {report.summary}", WIDTH)
    is_open = report.verdict in ("skipped", "unproven")
    style = "yellow" if is_open else "red" if report.exit_code else "green"
    lines += [paint(line, style) if colour else line for line in verdict]
    if report.next_command:
        # Never wrapped, so that it can be pasted.
        lines.append(f"Next: {printable(report.next_command)}")
    return "\n".join(lines)


def table(rows: Sequence[Sequence[str]], headers: Sequence[str]) -> str:
    from tabulate import tabulate

    return tabulate(rows, headers, disable_numparse=True)


def describe(finding: Finding, *, with_code: bool = True) -> str:
    """A finding's code, detail and places in one piece of text."""
    text = f"[{finding.code}] {finding.detail}" if finding.code and with_code else finding.detail
    if where := list(dict.fromkeys(finding.where)):
        places = ", ".join(map(str, where[:_MOST_PLACES]))
        more = ", ..." if len(where) > _MOST_PLACES else ""
        text += f"\nat {places}{more}"
    return text


def grouped(findings: Iterable[Finding], key: Callable[[Finding], Hashable]) -> list[list[Finding]]:
    groups: dict[Hashable, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(key(finding), []).append(finding)
    return list(groups.values())


def in_full(name: str, alike: Sequence[Finding]) -> Row:
    """Findings of one status and code. The code is given once, and so is a remedy they share."""
    first, paragraphs = alike[0], list[str]()
    if len(alike) > 1 and first.code:
        paragraphs.append(f"[{first.code}] {len(alike)} findings:")
    for group in grouped(alike, lambda finding: finding.fix):
        paragraphs += [describe(finding, with_code=len(alike) == 1) for finding in group]
        paragraphs += fix_of(group[0])
    status = first.status.upper() if first.blocks() else first.status
    return Row(name, "ignored" if first.ignored else status, paragraphs)


def fix_of(finding: Finding) -> list[str]:
    if isinstance(finding.fix, Command):
        return [finding.fix]
    return [f"fix: {finding.fix}"] if finding.fix else []


def skipped_because(findings: Sequence[Finding]) -> str:
    return f"{plural(len(findings), 'check')} skipped because of {findings[0].blocked_by}"


def _rows(findings: Sequence[Finding]) -> Iterator[Row]:
    def kind(finding: Finding) -> Hashable:
        if finding.status == "skip":
            return finding.detail
        return (finding.id, finding.status, finding.code or id(finding))

    for group in grouped(findings, kind):
        first, others = group[0], ", ".join(finding.id for finding in group[1:])
        if first.status != "skip":
            yield in_full(first.id, group)
        else:
            reason = skipped_because(group) if first.blocked_by else describe(first)
            also = f" (also {others})" if others else ""
            yield Row(first.id, "skip", [reason + also, *fix_of(first)])


def _wrap_note(note: str) -> list[str]:
    # A note of several lines is laid out already, like a histogram.
    return printable(note).split("\n") if "\n" in note else wrap(note, WIDTH, "  ")


def _lay_out(rows: Sequence[Row], colour: bool) -> Iterator[str]:
    names = max((len(printable(row.name)) for row in rows), default=0)
    statuses = max((len(row.status) for row in rows), default=0)
    margin = names + statuses + 4
    width = max(WIDTH - margin, WIDTH // 4)
    for row in rows:
        status = row.status.ljust(statuses)
        status = paint(status, _STYLES.get(row.status.lower(), "dim")) if colour else status
        first, *rest = [
            line
            for text in row.paragraphs
            for line in (
                _pasteable(text, width) if isinstance(text, Command) else wrap(text, width)
            )
        ] or [""]
        yield f"{printable(row.name).ljust(names)}  {status}  {first}".rstrip()
        yield from (" " * margin + line for line in rest)


def _pasteable(command: Command, width: int) -> list[str]:
    """Broken only between words, and only where the shell has a way to go on."""
    lines = ["fix:"]
    for word in re.findall(r"""(?:'[^']*'|"[^"]*"|\S)+""", printable(command)):
        is_full = len(lines[-1]) + len(word) + len("  \\") > width and lines[-1] != "fix:"
        if is_full and not system.is_windows():
            lines[-1] += " \\"
            lines.append(word)
        else:
            lines[-1] += f" {word}"
    return lines
