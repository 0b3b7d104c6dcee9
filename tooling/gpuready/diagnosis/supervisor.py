"""Following a run until its last process has ended, and ending one that is of no more use."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpuready.base import system
from gpuready.base.errors import EXIT_BLOCKED
from gpuready.base.process import Finished
from gpuready.base.process_tree import Member, ProcessTree, walk
from gpuready.base.relay import Relay
from gpuready.diagnosis import roles
from gpuready.diagnosis.activity import Activity
from gpuready.diagnosis.budget import Budget, Pacer
from gpuready.diagnosis.gpu_history import GpuHistory
from gpuready.diagnosis.redirected import Redirected
from gpuready.diagnosis.saver import Saver
from gpuready.findings.logs.progress import Progress
from gpuready.machine.monitor import Monitor

NAN_STEPS = 20
_SAMPLE_SECONDS = 2.0
_IDLE_MINUTES = 15  # without --stall-minutes
_DORMANT_MINUTES = 60  # then a run that shows no sign of life is ended for the sake of --on-exit
_LONGEST_WINDOW = 60.0  # seconds over which work is judged
_SOONEST_LOOK, _LATEST_LOOK = 0.1, 5.0  # seconds between looks, which grow as the run goes on
# How long no worker must be seen, without and with other processes: a shell may be starting one.
_SETTLE_SECONDS, _SETTLE_WITH_HELPERS = 0.3, 2.0
_GRACE_SECONDS = 60  # torchrun gives its ranks 30, and then kills them itself
_KILL_SECONDS = 5  # a driver can hold a process for ever
_WINDING_DOWN_SECONDS = 600  # in which a run may still be saving after a Ctrl-C
_SAVING_SECONDS = 300  # for a checkpoint that we have asked for, beyond two steps
_NOT_FOUND = 127  # as a shell says it
# How scripts put an end to their own helpers, as Python and as a shell report it.
_DISMISSED = {
    code
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGPIPE, signal.SIGTERM)
    for code in (-number, 128 + number)
}


@dataclass(frozen=True, kw_only=True)
class Policy:
    budget: Budget = field(default_factory=Budget)
    retries: int = 0
    stall_minutes: float | None = None
    keep_going: bool = False
    log: Path | None = None
    on_exit: str | None = None
    flags: tuple[str, ...] = ()  # that give `train` the same


@dataclass(frozen=True)
class Ending:
    exit_code: int
    by_user: bool = False
    is_planned: bool = False  # by the budget, so no time is spent on checking the machine


@contextlib.contextmanager
def doing_without(part: str, relay: Relay) -> Iterator[None]:
    """No fault of ours may end the run, change its exit code or leave the machine billing."""
    try:
        yield
    except Exception as error:
        relay.show(f"warning: gpuready watch goes on without {part}: {error}")


class Supervisor:
    def __init__(self, relay: Relay, pacer: Pacer, saver: Saver, policy: Policy, saves_first: bool):
        """With `saves_first`, a first Ctrl-C or SIGTERM is held back until the run has saved."""
        self._pacer, self.saver, self._saves_first = pacer, saver, saves_first
        self._held: int | None = None
        self._saving_for_budget = False
        self.gpus, self.redirected = GpuHistory(relay.note), Redirected(relay.path)
        self.relay, self._policy = relay, policy
        self._ends_dormant = policy.on_exit and not policy.stall_minutes
        self._minutes = policy.stall_minutes or _IDLE_MINUTES
        self._window = min(_LONGEST_WINDOW, self._minutes * 60 / 4)
        self._tree, self._output = ProcessTree(), Progress()
        self._signals: dict[int, float] = {}  # when each last came
        self._early: list[int] = []  # those that came before there was a run to pass them to
        self._said: set[str] = set()
        self._background: dict[int, str] = {}  # workers that outlived the command, by process id
        self._activity: Activity | None = Activity()
        self._still = self._dormant = self._printed = self._steps_in_foreground = 0
        relay.listener = self._output.feed

    @contextlib.contextmanager
    def passing_signals(self) -> Iterator[None]:
        names = ("INT", "TERM", "QUIT", "USR1", "USR2", "WINCH", "TSTP", "CONT")
        numbers = (getattr(signal, f"SIG{name}") for name in names)
        # What our caller has us ignore, the run ignores too.
        heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        with self._tree:
            before = {number: signal.signal(number, self._pass_on) for number in heeded}
            try:
                yield
            finally:
                for number, handler in before.items():
                    signal.signal(number, handler)

    def _pass_on(self, number: int, _: object = None) -> None:
        is_first = not self.told_to_stop()
        self._signals[number] = time.monotonic()
        tree, stops = self._tree, number in (signal.SIGINT, signal.SIGTERM)
        if not tree.child:
            self._early.append(number)
        elif stops and is_first and self._saves_first and self.saver.ask():
            self._held = number
        elif stops or number == signal.SIGQUIT:
            self._held = None
            tree.send(number, roles.to_be_told)
        elif number == signal.SIGTSTP:  # which a group without a terminal would ignore
            tree.send(signal.SIGSTOP, roles.all_but_terminals)
            os.kill(os.getpid(), signal.SIGSTOP)
        elif number == signal.SIGCONT:
            tree.send(number)
        elif number == signal.SIGWINCH:
            self.relay.resize()
            tree.send(number, lambda _: ())
        else:  # USR1 and USR2 would end a trainer's data loaders
            for worker in _topmost(roles.workers(tree.scan())):
                worker.send(number)

    def run(self, command: Sequence[str], variables: Mapping[str, str | None]) -> Ending:
        relay, kills = self.relay, system.oom_kills()
        interval = min(_SAMPLE_SECONDS, self._window)
        with Monitor(interval, self.gpus.add) as monitor:
            try:
                self._tree.start(command, relay, variables)
            except OSError as error:
                relay.drain()
                relay.note(f"error: cannot run {command[0]}: {error.strerror}")
                return Ending(_NOT_FOUND)
            for number in self._early:
                self._pass_on(number)
            stopped = False
            with doing_without("following the run's processes", relay):
                stopped = self._follow()
            while not stopped and self._tree.returncode is None:
                self._release_signal()
                stopped = self._is_over_budget()
                self._tree.wait(0 if stopped else _LATEST_LOOK)
            relay.drain()
            self.redirected.follow([])
            who, code = self._outcome()
            if code:
                monitor.wait_for_sample(interval + 1)  # an Xid can come just after the error
        if code and kills is not None and (new := (system.oom_kills() or 0) - kills) > 0:
            killed = f"the kernel killed {new} of the container's processes for want of memory"
            relay.note(killed, "host.ram")
        if told := self.told_to_stop():
            relay.note(f"it was sent {signal.Signals(told).name}", "run.interrupted", show=False)
        relay.note(f"{who} {Finished(code, '', '').ending}", show=False)
        if stopped:
            return Ending(EXIT_BLOCKED, is_planned=self._due <= 0 or self._saving_for_budget)
        code = code or -(told or 0)
        return Ending(128 - code if code < 0 else code, told == signal.SIGINT)

    def had_ctrl_c_since(self, moment: float) -> bool:
        return self._signals.get(signal.SIGINT, moment) > moment

    def told_to_stop(self) -> int | None:
        """A run that outlived a signal, and much later ended by itself, was not ended by it."""
        since = time.monotonic() - _WINDING_DOWN_SECONDS
        numbers = (signal.SIGINT, signal.SIGTERM)
        return next((n for n in numbers if self._signals.get(n, since) > since), None)

    def _outcome(self) -> tuple[str, int]:
        code = self._tree.returncode
        if code == 0:
            for pid, name in self._background.items():
                if (ended := self._tree.orphans_ended.get(pid, 0)) and ended not in _DISMISSED:
                    return f"{name}, in the background,", ended
        return "the command", -signal.SIGKILL if code is None else code

    def _follow(self) -> bool:
        """Whether it failed in such a way that we ended it."""
        began = judged = time.monotonic()
        empty_since = math.inf
        while True:
            ended, members = self._tree.returncode is not None, self._tree.scan()
            workers, now = roles.workers(members), time.monotonic()
            if ended and not workers:
                empty_since = min(empty_since, now)
                if now - empty_since >= (_SETTLE_WITH_HELPERS if members else _SETTLE_SECONDS):
                    if members:
                        self.relay.note(f"left running, and not waited for: {_names(members)}")
                    return False
                self._tree.wait(_SOONEST_LOOK)
                continue
            empty_since = math.inf
            self.redirected.follow(workers)
            if ended:
                self._note_background(workers)
            if self._is_nan():
                self._stop()
                return True
            self._release_signal()
            if self._is_over_budget():
                return True
            if now - judged >= self._window:  # time in which we were suspended counts only once
                judged = now
                idle = self._is_idle(workers if ended else list(walk(members)))
                if idle and (stalled := self._on_idle(workers)) is not None:
                    return stalled
                if self._ends_dormant and self._dormant * self._window >= _DORMANT_MINUTES * 60:
                    silence = f"no output and no work for {_DORMANT_MINUTES:g} minutes"
                    self.relay.note(f"the run was ended after {silence}", "run.stalled")
                    self._stop()
                    return True
            pause = min(max((now - began) / 10, _SOONEST_LOOK), _LATEST_LOOK)
            pause = (
                _SOONEST_LOOK if self._held or self._saving_for_budget else min(pause, self._due)
            )
            self._tree.wait(min(pause, judged + self._window - now))

    def _release_signal(self) -> None:
        if not (number := self._held):
            return
        self._say_once("saving a checkpoint first; a second signal ends the run at once")
        state, waited = self.saver.state, time.monotonic() - self._signals[number]
        is_late = not state or waited > _SAVING_SECONDS + 2 * state.longest
        # At its last step it saves anyway, and then has its result to write.
        if is_late or self.saver.has_saved:
            self._held = None
            self._tree.send(number, roles.to_be_told)

    @property
    def _due(self) -> float:
        state = self.saver.state
        has_ended = state.has_ended if state else any(s.finished for s in self._streams)
        return self._pacer.seconds_until_due(state, has_ended)

    def _is_over_budget(self) -> bool:
        """If so, the run has been ended."""
        pacer, saver, state = self._pacer, self.saver, self.saver.state
        counts = (stream.count for stream in self._streams if stream.count)
        step, steps = (state.step, state.steps) if state else next(counts, (0, 0))[:2]
        pacer.count(step, steps)
        with doing_without("a forecast", self.relay):
            pacer.forecast(state)
        if not self._saving_for_budget:
            if self._due > 0:
                return False
            self._saving_for_budget = saver.ask()
        if self._saving_for_budget and not saver.has_saved and pacer.budget.left > 0:
            return False
        limit = pacer.budget.describe(pacer.budget.seconds or 0)
        saved = ", after it had saved a checkpoint" if saver.has_saved else ""
        self.relay.note(f"the run was ended to stay within {limit}{saved}", "run.over-budget")
        self._stop(pacer.budget.left)
        return True

    def _note_background(self, workers: Sequence[Member]) -> None:
        is_first = not self._background
        self._background |= {worker.process.pid: _names([worker]) for worker in workers}
        if self.told_to_stop() == signal.SIGINT:
            # A shell starts its background jobs with Ctrl-C ignored.
            for worker in roles.to_be_told(_topmost(workers)):
                is_deaf = system.ignores_signal(worker.process.pid, signal.SIGINT)
                if is_deaf and self._say_once(f"ending {_names([worker])}"):
                    worker.send(signal.SIGTERM)
        elif is_first:
            self.relay.drain()  # or the command's own last steps would count as the background's
            self._steps_in_foreground = self._steps
            self.relay.note(f"the command has ended, and we wait for {_names(workers)}")

    @property
    def _streams(self) -> list[Progress]:
        return [self._output, *self.redirected.progress]

    @property
    def _steps(self) -> int:
        return sum(stream.steps for stream in self._streams)

    @property
    def has_trained(self) -> bool:
        return any(stream.steps or stream.finished for stream in self._streams)

    def _is_nan(self) -> bool:
        if all(stream.nan_steps < NAN_STEPS for stream in self._streams):
            return False
        problem = f"its loss had been NaN for {NAN_STEPS} logged steps"
        if self._policy.keep_going:
            self._say_once(f"WARNING without --keep-going we would have ended the run: {problem}")
        else:
            self.relay.note(f"the run was ended because {problem}", "run.diverged")
        return not self._policy.keep_going

    def _is_idle(self, members: Sequence[Member]) -> bool:
        """Called once in each window. True when the silence has just reached its limit."""
        code, streams = self._tree.returncode, self._streams
        # Once training is over, a loop that only prints the GPUs' state must not keep us waiting.
        only_steps = code is not None and (code != 0 or self.has_trained)
        printed = self._steps if only_steps else sum(stream.size for stream in streams)
        worked = True
        activity, self._activity = self._activity, None
        if activity:
            with doing_without("looking for a stall", self.relay):
                processes = [member.process for member in members]
                pollers = {m.process for m in members if only_steps and roles.may_only_poll(m)}
                worked = activity.worked(processes, self.gpus.take_recent(), pollers)
                self._activity = activity
        alive = worked or printed != self._printed or self.relay.is_held_up()
        self._still, self._printed = 0 if alive else self._still + 1, printed
        in_doubt = (activity and activity.spinning) or any(map(roles.waits_on_purpose, members))
        self._dormant = 0 if alive or in_doubt else self._dormant + 1
        needed = math.ceil(self._minutes * 60 / self._window)
        return self._still == needed or (self._still > needed and code is not None)

    def _on_idle(self, workers: Sequence[Member]) -> bool | None:
        """Whether it has stalled, or None if we go on waiting."""
        silence = f"no output and no work for {self._minutes:g} minutes"
        if self._tree.returncode is None and not self._policy.stall_minutes:
            self.relay.note(f"WARNING {silence}; with --stall-minutes we would end the run now")
            return None
        if stalled := not self._only_helpers_idle():
            action = "ended" if self._policy.stall_minutes else "given up"
            self.relay.note(f"the run was {action} after {silence}", "run.stalled")
        else:
            self.relay.note(f"no longer waiting for {_names(workers)}, after {silence}")
        self._background.clear()
        if self._policy.stall_minutes:
            self._stop()
        return stalled

    def _only_helpers_idle(self) -> bool:
        """So it is after the command has failed, or after training has finished."""
        if (code := self._tree.returncode) != 0:
            return code is not None
        trainings = [stream for stream in self._streams if stream.steps or stream.finished]
        if trainings and all(stream.finished for stream in trainings):
            return True
        return not self._policy.stall_minutes and self._steps == self._steps_in_foreground

    def _stop(self, grace: float = 0) -> None:
        tree = self._tree
        tree.send(signal.SIGTERM, roles.to_be_told)
        tree.send(signal.SIGCONT)
        deadline = time.monotonic() + max(grace, _GRACE_SECONDS)
        while (tree.returncode is None or roles.workers(tree.scan())) and (
            time.monotonic() < deadline
        ):
            tree.wait(_SOONEST_LOOK)
        deadline = time.monotonic() + _KILL_SECONDS
        while any(roles.all_but_terminals(tree.scan())) and time.monotonic() < deadline:
            tree.send(signal.SIGKILL, roles.all_but_terminals)
            tree.wait(_SOONEST_LOOK)

    def _say_once(self, message: str) -> bool:
        if is_new := message not in self._said:
            self._said.add(message)
            self.relay.note(message)
        return is_new


def _topmost(members: Sequence[Member]) -> set[Member]:
    return set(members) - {child for member in members for child in member.children}


def _names(members: Sequence[Member]) -> str:
    named = [f"{m.command.partition(' ')[0]} (pid {m.process.pid})" for m in members[:3]]
    return ", ".join(named) + (f" and {len(members) - 3} more" if len(members) > 3 else "")
