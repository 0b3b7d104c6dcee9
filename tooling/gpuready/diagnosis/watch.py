"""`watch`: run any training command, keep its log, and act when it stalls or ends."""

from __future__ import annotations

import contextlib
import json as json_module
import math
import os
import shlex
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from gpuready.base import process, system
from gpuready.base.commands import short_path
from gpuready.base.console import drop_unwritable_output, say, size
from gpuready.base.errors import EXIT_BLOCKED, UserError
from gpuready.base.files import atomic_write
from gpuready.base.relay import Relay
from gpuready.diagnosis.activity import Activity
from gpuready.diagnosis.gpu_history import GpuHistory
from gpuready.diagnosis.report import Context, diagnose
from gpuready.findings import Report
from gpuready.findings.logs.log import read_log
from gpuready.machine.monitor import Monitor
from gpuready.report.output import print_json
from gpuready.report.terminal import render

_SAMPLE_SECONDS = 2.0
_WARN_AFTER_MINUTES = 15
_LONGEST_WINDOW = 60.0  # seconds over which work is judged
_GRACE_SECONDS = 60  # torchrun gives its ranks 30, and then kills them itself
_WINDING_DOWN_SECONDS = 600  # in which a run may still be saving after a Ctrl-C
_NOT_FOUND = 127  # as a shell says it


@dataclass(frozen=True)
class _Ending:
    exit_code: int
    stalled: bool = False
    by_user: bool = False


def watch(
    command: Sequence[str],
    context: Context,
    *,
    log: Path | None,
    stall_minutes: float | None,
    on_exit: str | None,
    json: bool = False,
) -> int:
    hook = _split(on_exit) if on_exit else None
    log = log or Path(time.strftime("watch-%Y%m%d-%H%M%S.log"))
    started, report, file = time.monotonic(), None, None
    with Relay(log, "watch", shlex.join(command), to_stderr=json) as relay:
        gpus = GpuHistory(relay.note)
        ending = _run(command, relay, gpus, stall_minutes)
        with _doing_without("the report"):
            report = _report(relay, context, gpus, ending, time.monotonic() - started)
            file = _save(report, log)
    with _doing_without("the summary"):
        if report:
            shown = report.cause and not ending.by_user
            warnings = (f"warning: {finding.detail}" for finding in gpus.warnings())
            say("\n" + (render(report) if shown else "\n".join([*warnings, report.notes[-1]])))
        say(f"The log is {short_path(log)}" + (f", beside {file.name}." if file else "."))
        if json and report:
            print_json(report.to_json())
    drop_unwritable_output()  # the terminal may have gone, and the hook must not trip on it
    if hook and not ending.by_user:
        with _doing_without("--on-exit"):
            _run_hook(hook, ending, report, log, file)
    return ending.exit_code


def _split(on_exit: str) -> list[str]:
    try:
        program, *rest = shlex.split(on_exit)
    except ValueError as error:
        raise UserError(
            "--on-exit cannot be split into a command", "close its quotes, as a shell would need"
        ) from error
    if not shutil.which(program):
        say(f"warning: --on-exit names {program}, which is not a program that can be run now")
    if {"&&", "||", "|", ">", ">>", ";"} & {*rest}:
        say("warning: --on-exit runs without a shell; for one, write sh -c '...'")
    return [program, *rest]


@contextlib.contextmanager
def _doing_without(part: str) -> Iterator[None]:
    """No fault of ours may end the run, change its exit code or leave the machine billing."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(OSError):
            say(f"warning: gpuready watch goes on without {part}: {error}")


def _run(
    command: Sequence[str], relay: Relay, gpus: GpuHistory, stall_minutes: float | None
) -> _Ending:
    kills, stalled = system.oom_kills(), False
    interval = min(_SAMPLE_SECONDS, _window(stall_minutes))
    with Monitor(interval, gpus.add) as monitor:
        try:
            child = process.start(command, relay)
        except UserError as error:
            relay.drain()
            relay.note(f"error: {error.message}")
            return _Ending(_NOT_FOUND)
        with system.passing_signals(child.pid, relay.resize) as signals:
            with _doing_without("looking for a stall"):
                stalled = _wait_for_stall(child, relay, gpus, stall_minutes)
            if stalled:
                _stop(child)
            else:
                child.wait()
            relay.drain()
            code = child.returncode if child.returncode is not None else -9
            if code:
                monitor.wait_for_sample(interval + 1)  # an Xid can come just after the error
    if code and kills is not None and (new := (system.oom_kills() or 0) - kills) > 0:
        killed = f"the kernel killed {new} of the container's processes for want of memory"
        relay.note(killed, "host.ram")
    # A run that outlived a signal, and much later ended by itself, was not ended by it.
    recent = [n for n, at in signals.items() if time.monotonic() - at < _WINDING_DOWN_SECONDS]
    if stopping := next((n for n in recent if n in (signal.SIGINT, signal.SIGTERM)), None):
        relay.note(f"it was sent {signal.Signals(stopping).name}", "run.interrupted", show=False)
    relay.note(f"the command {process.Finished(code, '', '').ending}", show=False)
    exit_code = EXIT_BLOCKED if stalled else 128 - code if code < 0 else code
    return _Ending(exit_code, stalled, signal.SIGINT in recent and not stalled)


def _window(stall_minutes: float | None) -> float:
    return min(_LONGEST_WINDOW, (stall_minutes or _WARN_AFTER_MINUTES) * 60 / 4)


def _wait_for_stall(
    child: subprocess.Popen[bytes], relay: Relay, gpus: GpuHistory, stall_minutes: float | None
) -> bool:
    """False once the command has ended. Time in which we were suspended is not counted."""
    minutes, window = stall_minutes or _WARN_AFTER_MINUTES, _window(stall_minutes)
    needed = math.ceil(minutes * 60 / window)
    activity, output_at, still = Activity(child.pid), relay.output_at, 0
    waiting = threading.Thread(target=child.wait, daemon=True)  # `wait` with a limit would poll
    waiting.start()
    while True:
        waiting.join(window)
        if not waiting.is_alive():
            return False
        worked = activity.worked(gpus.take_recent())
        still = 0 if worked or relay.output_at != output_at else still + 1
        output_at = relay.output_at
        if still == needed:
            silence = f"no output and no work for {minutes:g} minutes"
            if stall_minutes:
                relay.note(f"the run was ended after {silence}", "run.stalled")
                return True
            relay.note(f"WARNING {silence}; with --stall-minutes we would end the run")


def _stop(child: subprocess.Popen[bytes]) -> None:
    """The last step also ends what ignored SIGTERM in its group. A driver can hold one for ever."""
    for force, seconds in ((False, _GRACE_SECONDS), (True, 5)):
        system.stop_process(child.pid, force=force, whole_group=True)
        deadline = time.monotonic() + seconds
        while system.group_exists(child.pid) and time.monotonic() < deadline:
            time.sleep(0.1)
        if not system.group_exists(child.pid):
            return


def _report(
    relay: Relay, context: Context, gpus: GpuHistory, ending: _Ending, seconds: float
) -> Report:
    with relay.read() as file:
        log = read_log(file, short_path(relay.path))
    report = diagnose([log], replace(context, here=not ending.by_user))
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
    )


def _save(report: Report, log: Path) -> Path | None:
    file = log.with_name(f"{log.name}.report.json")
    if not log.is_file():
        return None
    if file.exists() and not file.read_bytes().startswith(b'{\n  "schema"'):
        raise FileExistsError(f"{short_path(file)} is not a report of ours")
    atomic_write(file, json_module.dumps(report.to_json(), indent=2, default=str) + "\n")
    return file


def _run_hook(
    hook: Sequence[str], ending: _Ending, report: Report | None, log: Path, file: Path | None
) -> None:
    cause = report.cause if report else "run.unknown" if ending.exit_code else None
    variables = {
        **os.environ,  # with the variables that our own workers are denied
        "GPUREADY_CAUSE": cause or "",
        "GPUREADY_SUMMARY": report.summary if report else "",
        "GPUREADY_EXIT_CODE": str(ending.exit_code),
        "GPUREADY_LOG": str(log.absolute()),
        "GPUREADY_REPORT": str(file.absolute()) if file else "",
    }
    if file:
        with contextlib.suppress(OSError), log.open("rb") as kept:
            os.fsync(kept.fileno())  # the hook may switch the machine off
    if not (done := process.run(hook, env=variables, show=True)).ok:
        say(f"warning: --on-exit {done.ending}")
