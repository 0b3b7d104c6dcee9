"""A diagnosis as our usual report."""

from __future__ import annotations

import io
import platform
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpuready.base.errors import EXIT_BLOCKED, EXIT_GPU, EXIT_OK
from gpuready.base.process import Command
from gpuready.base.redaction import redact
from gpuready.diagnosis.remedies import remedy
from gpuready.findings import Finding, Place, Report, failed, passed, skipped
from gpuready.findings.logs.cause import Diagnosis, find_cause, noted
from gpuready.findings.logs.events import Event
from gpuready.findings.logs.lines import Line
from gpuready.findings.logs.log import MOST_EARLIER, Log, read_log
from gpuready.findings.signatures import UNKNOWN, Signature
from gpuready.findings.signatures.frames import last_own
from gpuready.findings.xid import look_up
from gpuready.project import Project

_MACHINE_FAMILIES = ("gpu", "driver", "torch")
_MOST_FOLLOWED = 5
_UNFINISHED = "run.unfinished"
_LOOK_FURTHER = (
    "if it is no longer running, it was killed from outside or its machine went down: diagnose"
    " its stderr, the scheduler's log and `dmesg` too"
)
_NAN_EVALUATION = Signature(
    "run.diverged",
    "the last eval loss is NaN",
    (),
    "if the model still answers well, some eval rows have no trained token, so raise"
    " {max_seq_length} or remove those rows; if not, lower the learning rate and avoid fp16",
)


@dataclass(frozen=True)
class Context:
    config: Project | None = None  # given only if the user has named the run's file
    python: str | None = None
    here: bool | None = None  # whether this is the machine that failed; None asks the log

    def __post_init__(self) -> None:
        """So that `watch` says before the run, and not after it, that the file is broken."""
        if self.config and not self.config.other_config:
            self.config.require_recipe()


def diagnose(logs: Sequence[Log], context: Context) -> Report:
    diagnosis = find_cause(logs) or _unfinished(logs) or _nan_evaluation(logs)
    earlier = _earlier_failures(logs)
    if diagnosis is None:
        return _with_earlier(_no_failure(logs), earlier)
    root, code = diagnosis.root, diagnosis.code
    here = _is_here(logs) if context.here is None else context.here
    fix, where = remedy(diagnosis, logs, context.config)
    where = (Place(root.source, root.line.number), *where)
    if own := last_own(root.frames):
        where += (Place(own.file, own.line),)
    cause = replace(failed(code, diagnosis.meaning, fix, where), id="run.log")
    label = {UNKNOWN: "First error", _UNFINISHED: "Last line"}.get(code, "Cause")
    notes = [f"{label}, {_quote(root, 400)}"]
    notes += [f"Followed, {_quote(event, 160)}" for event in diagnosis.followed[:_MOST_FOLLOWED]]
    of_machine = code.partition(".")[0] in _MACHINE_FAMILIES
    report = Report(
        title="diagnose",
        verdict="failed",
        exit_code=EXIT_GPU if of_machine else EXIT_BLOCKED,
        summary=f"{diagnosis.meaning}.",
        checks=(cause, *(_machine_now(context, of_machine) if here else ())),
        cause=code,
        next_command=fix if isinstance(fix, Command) else None,
        notes=tuple(notes),
        extra={
            "evidence": _fields(root),
            "followed": [_fields(event) for event in diagnosis.followed[:_MOST_FOLLOWED]],
            "this_machine": here,
        },
    )
    return _with_earlier(report, earlier)


def _earlier_failures(logs: Sequence[Log]) -> list[Diagnosis]:
    runs = (find_cause([run]) for log in logs for run in log.earlier)
    return list({found.root.text: found for found in runs if found}.values())[-MOST_EARLIER:]


def _with_earlier(report: Report, earlier: Sequence[Diagnosis]) -> Report:
    notes = (f"An earlier run failed with {e.code}, {_quote(e.root, 120)}" for e in earlier)
    fields = [{"cause": failure.code, **_fields(failure.root)} for failure in earlier]
    return replace(report, notes=(*report.notes, *notes), extra={**report.extra, "earlier": fields})


def diagnose_text(text: str, context: Context) -> Report | None:
    """None if it holds no error."""
    log = read_log(io.BytesIO(text.encode(errors="replace")), "text")
    report = diagnose([log], context)
    if report.cause and (report.cause != _UNFINISHED or log.cut_traceback):
        return report
    if not (number := re.search(r"\bXid\b(?: \(.{0,40}?\))?[:= ]+(\d{1,4})\b", text, re.I)):
        return None
    xid = look_up(int(number[1]))  # one that ends no run by itself
    finding = replace(skipped(f"{xid} names no cause by itself", xid.remedy), id="run.log")
    summary = f"{finding.detail}."
    return replace(_no_failure([log]), verdict="skipped", summary=summary, checks=(finding,))


def _unfinished(logs: Sequence[Log]) -> Diagnosis | None:
    """Success needs evidence, though usually one rank alone gives it."""
    for log in logs:
        cut, course = log.cut_traceback, log.course
        if cut and cut.position > max(course.moved_at, course.finished_at):
            meaning = "the log stops inside a traceback, before it names the error"
            fix = "get the rest of the log, or run it again under `gpuready watch`"
            return Diagnosis(replace(cut, signature=Signature(_UNFINISHED, meaning, (), fix)))
    if any(log.course.reached_its_end for log in logs):
        return None
    log = max(logs, key=lambda log: (log.course.has_trained, bool(log.last)))
    count = log.course.count
    stage = "before the run's end"
    if count and 0 < count.done < count.total:
        stage = f"after step {count.done:,} of {count.total:,}"
    signature = Signature(_UNFINISHED, f"the log stops {stage}, with no error", (), _LOOK_FURTHER)
    return Diagnosis(noted(log, log.last or Line(1, "", "", None), signature))


def _nan_evaluation(logs: Sequence[Log]) -> Diagnosis | None:
    lines = ((log, line) for log in logs for line in log.losses.nan_evaluations.values())
    return next((Diagnosis(noted(log, line, _NAN_EVALUATION)) for log, line in lines), None)


def _no_failure(logs: Sequence[Log]) -> Report:
    finding = passed("the run finished, and no error or bad loss lasted")
    return Report(
        title="diagnose",
        verdict="healthy",
        exit_code=EXIT_OK,
        summary=f"{finding.detail}.",
        checks=(replace(finding, id="run.log"),),
        extra={"evidence": None, "followed": [], "this_machine": _is_here(logs)},
    )


def _is_here(logs: Sequence[Log]) -> bool:
    """Only if the logs name this host and no other."""
    names = {host.partition(".")[0] for log in logs for host in log.hosts}
    return names == {platform.node().partition(".")[0]} - {"localhost"} and bool(names)


def _machine_now(context: Context, suspected: bool) -> list[Finding]:
    from gpuready.checks.preflight import gather
    from gpuready.facts import Facts, Options

    options = Options(python=context.python, quick=True, only=_MACHINE_FAMILIES, every_gpu=True)
    findings = gather(Facts(Project(Project.find().root), options))
    faults = [f for f in findings if f.code and f.family in _MACHINE_FAMILIES]
    if not suspected and any(fault.code in ("gpu.none", "gpu.other-vendor") for fault in faults):
        return []  # it ran on the CPU
    # Unless it was named, we may be looking at another Python than the run's.
    faults = [fault for fault in faults if context.python or fault.code != "torch.missing"]
    if faults:
        return [replace(fault, detail=f"this machine now: {fault.detail}") for fault in faults]
    return [replace(passed("the quick checks find no fault in this machine now"), id="gpu.now")]


def _text(event: Event, width: int) -> str:
    """Redacted first, since a credential that has been cut may not be recognised."""
    return textwrap.shorten(redact(event.text), width, placeholder=" ...")


def _quote(event: Event, width: int) -> str:
    rank = "" if (number := event.line.named_rank) is None else f" on rank {number}"
    return f"at {event.source}:{event.line.number}{rank}: {_text(event, width)}"


def _fields(event: Event) -> dict[str, Any]:
    line, own = event.line, last_own(event.frames)
    return {
        "file": event.source,
        "line": line.number,
        "rank": line.named_rank,
        "text": _text(event, 1000),
        "frame": own and {"file": own.file, "line": own.line},
    }
