"""`watch`: run any training command, keep its log, and report and act when it ends."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import shlex
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from gpuready.base import system
from gpuready.base.commands import short_path
from gpuready.base.console import drop_unwritable_output, printable, size
from gpuready.base.errors import EXIT_BLOCKED
from gpuready.base.files import atomic_write
from gpuready.base.redaction import redact
from gpuready.base.relay import Relay
from gpuready.diagnosis.hook import Hook
from gpuready.diagnosis.report import Context, diagnose
from gpuready.diagnosis.supervisor import Ending, Supervisor, doing_without
from gpuready.findings import Finding, Report
from gpuready.findings.logs.log import read_log
from gpuready.report.output import as_text, show_report

assert sys.platform != "win32"


def watch(
    command: Sequence[str],
    context: Context,
    *,
    log: Path | None,
    stall_minutes: float | None,
    keep_going: bool,
    on_exit: str | None,
    json: bool = False,
) -> int:
    hook = Hook(on_exit) if on_exit else None
    path = log or Path(time.strftime("watch-%Y%m%d-%H%M%S.log"))
    started, report, file = time.monotonic(), None, None
    with Relay(
        path, "watch", shlex.join(command), to_stderr=json, opener=lambda p: _claim(p, bool(log))
    ) as relay:
        if log and relay.path != log:
            relay.show(f"warning: another run is writing {log}, so this one's log is {relay.path}")
        run = Supervisor(
            relay, stall_minutes=stall_minutes, keep_going=keep_going, has_hook=bool(hook)
        )
        with _on_hang_up(lambda *_: None):
            with run.passing_signals():
                ending, ended = run.run(command), time.monotonic()
                with doing_without("the report", relay):
                    report, ending = _report(relay, context, run, ending, started)
                    file = _save(report, relay.path)
                with doing_without("the summary", relay):
                    _summarise(relay, report, file, run, ending, json=json)
                drop_unwritable_output()
            if not hook or ending.by_user or run.had_ctrl_c_since(ended):
                return ending.exit_code
            with _on_hang_up(signal.SIG_IGN):  # which the hook inherits
                return _run_hook(hook, relay, ending, report, file)


@contextlib.contextmanager
def _on_hang_up(handler: signal._HANDLER) -> Iterator[None]:
    before = signal.getsignal(signal.SIGHUP)
    if before != signal.SIG_IGN:  # under nohup, the run is to ignore it too
        signal.signal(signal.SIGHUP, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, before)


def _claim(wanted: Path, may_append: bool) -> tuple[Path, BinaryIO]:
    """A log that no other watch writes to. Its lock lasts as long as the file is open."""
    for number in itertools.count(1):
        path = wanted.with_stem(f"{wanted.stem}-{number}") if number > 1 else wanted
        try:
            if number > 1 or not may_append:
                path.touch(exist_ok=False)
        except FileExistsError:
            continue
        file = path.open("ab", buffering=0)
        try:
            if path.is_file() and path.parent != Path("/dev"):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            continue
        except OSError:
            pass  # some network file systems have no locks
        break
    return path, file


def _report(
    relay: Relay, context: Context, run: Supervisor, ending: Ending, started: float
) -> tuple[Report, Ending]:
    seconds, gpus = time.monotonic() - started, run.gpus
    with relay.read() as file:
        logs = [read_log(file, short_path(relay.path))]
    logs += run.redirected.logs(in_doubt=bool(ending.exit_code) or not run.has_trained)
    report = diagnose(logs, replace(context, here=not ending.by_user))
    ending = replace(ending, exit_code=ending.exit_code or report.exit_code)
    memory = system.largest_child_memory()
    summary = f"Ran for {tqdm.format_interval(seconds)}, and exited with code {ending.exit_code}."
    summary += f" Its largest process peaked at {size(memory)} of RAM." if memory else ""
    figures = {
        "exit_code": ending.exit_code,
        "seconds": round(seconds, 1),
        "peak_ram_bytes": memory,
    }
    return replace(
        report,
        title="watch",
        checks=(*report.checks, *(replace(f, id="gpu.watched") for f in gpus.warnings())),
        notes=(*report.notes, f"{summary} {gpus.describe()}"),
        extra={**report.extra, "run": figures | gpus.to_json()},
    ), ending


def _save(report: Report, log: Path) -> Path | None:
    file = log.with_name(f"{log.name}.report.json")
    if not log.is_file():
        return None
    if file.exists() and not file.read_bytes().startswith(b'{\n  "schema"'):
        raise FileExistsError(f"{short_path(file)} is not a report of ours")
    atomic_write(file, as_text(report, json=True) + "\n")
    return file


def _summarise(
    relay: Relay,
    report: Report | None,
    file: Path | None,
    run: Supervisor,
    ending: Ending,
    *,
    json: bool,
) -> None:
    if report and report.cause and not ending.by_user:
        relay.show("\n" + as_text(report))
    elif report:
        warnings = (f"warning: {finding.detail}" for finding in run.gpus.warnings())
        relay.show("\n".join(["", *warnings, report.notes[-1]]))
    relay.show(f"The log is {short_path(relay.path)}" + (f", beside {file.name}." if file else "."))
    if json and report:
        show_report(report, json=True)


def _run_hook(
    hook: Hook, relay: Relay, ending: Ending, report: Report | None, file: Path | None
) -> int:
    cause = report.cause if report else "run.unknown" if ending.exit_code else None
    variables = {
        "GPUREADY_CAUSE": cause or "",
        "GPUREADY_SUMMARY": printable(redact(report.summary)) if report else "",
        "GPUREADY_EXIT_CODE": str(ending.exit_code),
        "GPUREADY_LOG": str(relay.path.absolute()),
        "GPUREADY_REPORT": str(file.absolute()) if file else "",
    }
    try:
        if (done := hook.run(variables, relay)).ok:
            return ending.exit_code
        problem = f"--on-exit {done.ending}"
    except OSError as error:
        problem = f"--on-exit could not be started: {error.strerror}"
    fix = "if it was to stop this machine, stop it yourself: it may still be billing"
    relay.note(f"ERROR: {problem}; {fix}")
    exit_code = ending.exit_code or EXIT_BLOCKED
    if report and file:
        with doing_without("the hook's failure in the report", relay):
            finding = Finding(id="run.on-exit", status="error", detail=problem, fix=fix)
            checks, code = (*report.checks, finding), report.exit_code or EXIT_BLOCKED
            _save(replace(report, checks=checks, exit_code=code), relay.path)
    return exit_code
