"""What the parts have found on one machine, kept in a folder across calls."""

from __future__ import annotations

import json
import platform
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from gpuready.base.commands import short_path
from gpuready.base.console import plural, say
from gpuready.base.errors import EXIT_BLOCKED, EXIT_OK
from gpuready.base.files import atomic_write
from gpuready.base.version import __version__
from gpuready.findings import Finding, Report
from gpuready.report import markdown


@dataclass
class Record:
    folder: Path
    device: str
    machine: list[str]
    findings: dict[str, list[Finding]]  # by part, in the parts' order
    commands: dict[str, dict[str, Any]] = field(default_factory=dict)  # by "PART: COMMAND"

    @property
    def files(self) -> tuple[Path, Path]:
        return self.folder / f"{self.device}.json", self.folder / f"{self.device}.md"

    def take_up_earlier(self) -> None:
        """A record that is not of this machine and release is set aside, and never mixed in."""
        if not self.files[0].exists():
            return
        try:
            earlier = json.loads(self.files[0].read_bytes())
            findings = msgspec.convert(earlier["checks"], list[Finding])
            commands = msgspec.convert(earlier["commands"], dict[str, dict[str, Any]])
            is_ours = (earlier["gpuready"], earlier["machine"]) == (__version__, self.machine)
        except (ValueError, KeyError, TypeError, msgspec.ValidationError):
            is_ours = False
        if not is_ours:
            stem = f"{self.device}-{time.time_ns()}"
            for file in filter(Path.exists, self.files):
                say(f"The earlier record is now {short_path(file.rename(file.with_stem(stem)))}.")
            return
        self.commands = commands
        for part, blank in self.findings.items():
            self.findings[part] = [f for f in findings if f.id == blank[0].id] or blank

    def begin(self, part: str, unfinished: Finding) -> None:
        """So that a part that is cut off does not show its last call's result."""
        self.findings[part] = [unfinished]
        self.commands = {k: v for k, v in self.commands.items() if not k.startswith(f"{part}: ")}
        self.write()

    def write(self) -> None:
        report = self.report([*self.findings])
        atomic_write(self.files[0], json.dumps(report.to_json(), indent=2, default=str))
        atomic_write(self.files[1], markdown.render(report) + "\n")

    def report(self, parts: Sequence[str]) -> Report:
        findings = [finding for part in parts for finding in self.findings[part]]
        seconds = {part: round(sum(f.seconds for f in self.findings[part]), 1) for part in parts}
        blocking = [finding for finding in findings if finding.blocks()]
        skips = [finding for finding in findings if finding.status == "skip" and finding.applies]
        count = sum(finding.status == "pass" for finding in findings)
        summary = f"{plural(count, 'check')} passed on {self.device}"
        summary += f" in {sum(seconds.values()):.0f} s"
        for words, found in (
            ("failed", blocking),
            ("warnings in", [finding for finding in findings if finding.status == "warn"]),
            ("not checked", skips),
        ):
            summary += f"; {words}: {', '.join(dict.fromkeys(f.id for f in found))}" * bool(found)
        has_answer = any(finding.status != "skip" for finding in findings)
        return Report(
            title="hardware",
            verdict="failed" if blocking else "passed" if has_answer and not skips else "skipped",
            exit_code=EXIT_BLOCKED if blocking else EXIT_OK,
            summary=summary,
            checks=tuple(findings),
            cause=blocking[0].code if blocking else None,
            notes=(
                f"Machine: {', '.join(self.machine)}",
                f"Seconds: {', '.join(f'{part} {n:.0f}' for part, n in seconds.items())}",
                f"Record: {' and '.join(map(short_path, self.files))}",
            ),
            extra={
                "gpuready": __version__,
                "device": self.device,
                "machine": self.machine,
                "platform": platform.platform(),
                "seconds": seconds,
                "commands": {k: v for k, v in self.commands.items() if k.split(":")[0] in parts},
            },
        )
