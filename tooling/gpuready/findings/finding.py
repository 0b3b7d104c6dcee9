"""What checks find, and the report that gathers it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from gpuready.base.commands import short_path
from gpuready.base.errors import EXIT_OK, EXIT_UNPROVEN
from gpuready.base.redaction import redact_all

REPORT_SCHEMA = 1

Status = Literal["pass", "warn", "fail", "skip", "error"]


@dataclass(frozen=True)
class Place:
    file: str
    line: int | None = None

    @classmethod
    def of(cls, path: Path, line: int | None = None) -> Place:
        return cls(short_path(path), line)

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One outcome of one check. The runner fills in `id`, `title`, `seconds` and `ignored`."""

    id: str = ""
    status: Status
    code: str | None = None
    detail: str
    fix: str | None = None
    where: tuple[Place, ...] = ()
    seconds: float = 0.0
    ignored: bool = False
    # False for a skip that leaves nothing open, such as a GPU check in a CPU run.
    applies: bool = True
    # True for a skip that the user asked for, as with --quick.
    left_out: bool = False
    title: str = ""
    # For a skip that follows from a fault: that fault's code, or its check's id if it has none.
    blocked_by: str | None = None
    # What it measured, for the top of the report's JSON.
    figures: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    # A pass in fewer words than `detail`, for the short screen.
    gist: str = field(default="", compare=False, repr=False)

    @property
    def family(self) -> str:
        return self.id.partition(".")[0]

    def blocks(self, strict: bool = False) -> bool:
        serious = self.status in ("fail", "error") or (strict and self.status == "warn")
        return serious and not self.ignored

    def to_json(self) -> dict[str, Any]:
        fields = {k: value for k, value in vars(self).items() if k not in ("figures", "gist")}
        return fields | {"where": [asdict(place) for place in self.where]}


def passed(detail: str, *, gist: str = "") -> Finding:
    return Finding(status="pass", detail=detail, gist=gist)


def warned(code: str, detail: str, fix: str | None, where: Iterable[Place] = ()) -> Finding:
    """The run works, but could be better."""
    return Finding(status="warn", code=code, detail=detail, fix=fix, where=tuple(where))


def failed(code: str, detail: str, fix: str | None, where: Iterable[Place] = ()) -> Finding:
    """The run would crash, or its result would be worthless."""
    return Finding(status="fail", code=code, detail=detail, fix=fix, where=tuple(where))


def skipped(reason: str, fix: str | None = None) -> Finding:
    """The question stays open, and the verdict says so."""
    return Finding(status="skip", detail=reason, fix=fix)


def left_out(reason: str, fix: str | None = None) -> Finding:
    """The question stays open by the user's own choice, so no run is unproven for it."""
    return Finding(status="skip", detail=reason, fix=fix, left_out=True)


def skipped_for(cause: str) -> Finding:
    """The question cannot be asked until that fault is fixed."""
    return Finding(status="skip", detail=f"follows from {cause}", blocked_by=cause)


def not_applicable(reason: str) -> Finding:
    """The question does not arise here."""
    return Finding(status="skip", detail=reason, applies=False)


@dataclass(frozen=True)
class Report:
    title: str
    verdict: str
    exit_code: int
    summary: str
    checks: tuple[Finding, ...]
    cause: str | None = None
    next_command: str | None = None
    # Lines shown above the table, and further fields of the JSON object.
    notes: tuple[str, ...] = ()
    extra: dict[str, Any] = field(default_factory=dict)
    details: tuple[str, ...] = ()  # notes that the short screen leaves out

    @property
    def stops_run(self) -> bool:
        """A run that is only unproven may go on."""
        return self.exit_code not in (EXIT_OK, EXIT_UNPROVEN)

    def to_json(self) -> dict[str, Any]:
        fields = {
            "schema": REPORT_SCHEMA,
            "verdict": self.verdict,
            "exit_code": self.exit_code,
            "cause": self.cause,
            "summary": self.summary,
            "next": self.next_command,
            **self.extra,
            "checks": [finding.to_json() for finding in self.checks],
        }
        return redact_all(fields)
