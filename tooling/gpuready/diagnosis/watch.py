"""`watch`: run any training command, keep its log, and report and act when it ends."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import shlex
import signal
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from gpuready.diagnosis import estimates, retries
from gpuready.diagnosis.budget import Budget, Pacer
from gpuready.diagnosis.hook import Hook
from gpuready.diagnosis.report import Context, diagnose
from gpuready.diagnosis.saver import Saver
from gpuready.diagnosis.supervisor import Ending, Policy, Supervisor, doing_without
from gpuready.findings import Finding, Report
from gpuready.findings.logs.log import read_log
from gpuready.project import Project
from gpuready.report.output import as_text, show_report
from gpuready.trainers.resume import takes_checkpoint

_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's
_RETRY_SECONDS = 30.0  # times the number of the retry
_Failure = tuple[str | None, int]  # its cause and its step


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    variables: Mapping[str, str | None] = field(default_factory=dict)
    resume: str | None = None  # the command that goes on with it
    folder: Path | None = None  # of its checkpoints, if that is known beforehand
    resumes_in: Path | None = None
    estimate: float | None = None  # seconds for a step
    saves_first: bool = False  # when it is told to stop

    @classmethod
    def of(cls, command: Sequence[str], context: Context, policy: Policy) -> Job:
        """The user's own words, which alone say how it was launched."""
        job = cls(command, estimate=estimates.recall(command, context.config))
        if "gpuready" in map(os.path.basename, command) or not takes_checkpoint(command):
            return job
        flags = policy.flags + (("--python", context.python) if context.python else ())
        flags += () if any(map(os.path.exists, _GPU_DEVICES)) else ("--device", "cpu")
        project = Project.find().running(command)
        return replace(job, resume=project.command("train", "--resume", *flags))


def watch(job: Job, context: Context, policy: Policy, *, json: bool = False) -> int:
    hook, log = Hook(policy.on_exit) if policy.on_exit else None, policy.log
    path = log or Path(time.strftime("watch-%Y%m%d-%H%M%S.log"))
    about, failures = shlex.join(job.command), list[_Failure]()
    with (
        Relay(path, "watch", about, to_stderr=json, opener=lambda p: _claim(p, bool(log))) as relay,
        _on_hang_up(lambda *_: None),
    ):
        if log and relay.path != log:
            relay.show(f"warning: another run is writing {log}, so this one's log is {relay.path}")
        while True:
            started, report, file, again = time.monotonic(), None, None, None
            with _supervised(job, policy, relay) as (run, variables):
                ending, ended = run.run(job.command, variables), time.monotonic()
                with doing_without("the report", relay):
                    report, ending = _report(relay, context, run, ending, started, policy.budget)
                    file = _save(report, relay.path)
                if report and report.cause and len(failures) < policy.retries:
                    with doing_without("a retry", relay):
                        again = _retry(job, policy, run, report, failures)
                if not again:
                    with doing_without("the summary", relay):
                        _summarise(report, file, run, ending)
                        if json and report:
                            show_report(report, json=True)
                    drop_unwritable_output()
                    break
            job = again
            relay.begin(shlex.join(job.command))
        if not hook or ending.by_user or run.had_ctrl_c_since(ended):
            return ending.exit_code
        with _on_hang_up(signal.SIG_IGN):  # which the hook inherits
            return _run_hook(hook, relay, ending, report, file)


@contextlib.contextmanager
def _supervised(
    job: Job, policy: Policy, relay: Relay
) -> Iterator[tuple[Supervisor, Mapping[str, str | None]]]:
    """A plain `watch` puts nothing into the run."""
    if job.resume:
        relay.note(f"to resume: {job.resume}", show=False)
    with contextlib.ExitStack() as stack:
        saver, variables = Saver(Path(os.devnull)), job.variables
        if job.saves_first or policy.budget.seconds or policy.retries:
            with doing_without("checkpoints on request", relay):
                folder = tempfile.TemporaryDirectory(prefix="gpuready-", ignore_cleanup_errors=True)
                saver = Saver(Path(stack.enter_context(folder)), job.resumes_in)
                variables = {**variables, **saver.variables}
        pacer = Pacer(policy.budget, relay.note, job.estimate, job.folder or Path.cwd())
        run = Supervisor(relay, pacer, saver, policy, job.saves_first)
        with run.passing_signals():
            yield run, variables


def _retry(
    job: Job, policy: Policy, run: Supervisor, report: Report, failures: list[_Failure]
) -> Job | None:
    """The job that goes on, once the cause has had time to pass."""
    if run.told_to_stop() or report.cause == "run.over-budget":
        return None
    pause, state, relay = _RETRY_SECONDS * (len(failures) + 1), run.saver.state, run.relay
    if not retries.may_pass(report):
        reason = f"{report.cause} would happen again"
    elif state and state.step and (report.cause, state.step) in failures:
        reason = "it has failed in the same way at the same step before"
    elif policy.budget.left < 2 * pause:
        reason = "the budget is nearly spent"
    elif not (
        plan := retries.going_on(job.command, state)
        if state or run.has_trained
        else (job.command, job.resumes_in)
    ):
        reason = "this command cannot be told to resume, and would start again"
    else:
        failures.append((report.cause, state.step if state else 0))
        retry = f"retry {len(failures)} of {policy.retries}, in {pause:g} s"
        relay.show(f"\ngpuready watch: {report.summary} That may pass: {retry}.")
        until = time.monotonic() + pause
        while time.monotonic() < until and not run.told_to_stop():
            time.sleep(0.1)
        return None if run.told_to_stop() else replace(job, command=plan[0], resumes_in=plan[1])
    relay.show(f"gpuready watch: no retry, since {reason}.")
    return None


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
    relay: Relay, context: Context, run: Supervisor, ending: Ending, started: float, budget: Budget
) -> tuple[Report, Ending]:
    seconds, gpus = time.monotonic() - started, run.gpus
    with relay.read() as file:
        logs = [read_log(file, short_path(relay.path))]
    logs += run.redirected.logs(in_doubt=bool(ending.exit_code) or not run.has_trained)
    report = diagnose(logs, replace(context, here=not (ending.by_user or ending.is_planned)))
    ending = replace(ending, exit_code=ending.exit_code or report.exit_code)
    memory = system.largest_child_memory()
    summary = f"Ran for {tqdm.format_interval(seconds)}, and exited with code {ending.exit_code}."
    summary += f" Its largest process peaked at {size(memory)} of RAM." if memory else ""
    if budget.price:
        summary += f" That makes {budget.describe(budget.spent)} in all."
    figures = {
        "cost": budget.price and round(budget.price * budget.spent / 3600, 2),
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


def _summarise(report: Report | None, file: Path | None, run: Supervisor, ending: Ending) -> None:
    relay = run.relay
    if report and report.cause and not ending.by_user:
        relay.show("\n" + as_text(report))
    elif report:
        warnings = (f"warning: {finding.detail}" for finding in run.gpus.warnings())
        relay.show("\n".join(["", *warnings, report.notes[-1]]))
    if report and ending.by_user and report.next_command:
        relay.show(f"Next: {report.next_command}")
    relay.show(f"The log is {short_path(relay.path)}" + (f", beside {file.name}." if file else "."))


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
