"""A command and every process that it starts, wherever they go. For Linux and macOS."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import select
import signal
import subprocess
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import psutil

from gpuready.base.lifeline import WATCHER
from gpuready.base.relay import Relay
from gpuready.base.system import adopt_orphans, signal_group

# Added to PATH, the one variable that tmux hands on to a pane of a server that already runs.
_MARK = "/nonexistent/gpuready-run-"
_INTERPRETER = re.compile(r"python[\d.]*|(?:ba|da|z|k)?sh", re.I)


@dataclass(eq=False)
class Member:
    process: psutil.Process
    words: list[str]
    children: list[Member] = field(default_factory=list)

    @property
    def command(self) -> str:
        """Its command line from the name of the program, script or module on."""
        program, *rest = self.words or ["?"]
        flags = list(itertools.takewhile(lambda word: word.startswith("-"), rest))
        is_inline = any(re.fullmatch(r"-\w*c\w*", flag) for flag in flags)
        if _INTERPRETER.fullmatch(os.path.basename(program)) and not is_inline:
            program, *rest = rest[len(flags) :] or [program]
        return " ".join([os.path.basename(program), *rest]).strip()

    @property
    def group(self) -> int | None:
        with contextlib.suppress(OSError):
            return os.getpgid(self.process.pid)
        return None

    def send(self, number: int) -> None:
        with contextlib.suppress(psutil.Error):
            self.process.send_signal(number)


def walk(members: Iterable[Member]) -> Iterator[Member]:
    for member in members:
        yield member
        yield from walk(member.children)


class ProcessTree:
    """Within its `with` block, Linux makes us the parent of the command's orphans."""

    def __init__(self) -> None:
        self.child: subprocess.Popen[bytes] | None = None
        self.orphans_ended: dict[int, int] = {}  # their return codes, by process id
        self._mark = _MARK + uuid.uuid4().hex[:12]
        self._older: set[int] = set()
        self._known: set[psutil.Process] = set()
        self._woken, self._waker = os.pipe()

    def __enter__(self) -> ProcessTree:
        adopt_orphans(True)
        os.set_blocking(self._waker, False)
        # A signal can land on any thread, and would not otherwise wake the main one.
        self._wakeup_before = signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        self._handler_before = signal.signal(signal.SIGCHLD, lambda *_: None)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGCHLD, self._handler_before)
        signal.set_wakeup_fd(self._wakeup_before)
        adopt_orphans(False)
        os.close(self._woken)
        os.close(self._waker)

    def start(
        self, command: Sequence[str], relay: Relay, variables: Mapping[str, str | None]
    ) -> None:
        """With our stdin and environment, in a session that no hang-up reaches."""
        # Unbuffered, or a pipe would hold its lines back.
        changed = {"PYTHONUNBUFFERED": "1", **os.environ, **variables}
        env = {name: value for name, value in changed.items() if value is not None}
        env["PATH"] = os.pathsep.join([*os.get_exec_path(env), self._mark])
        with relay.channels() as (out, err):
            self._older = set(psutil.pids())
            self.child = subprocess.Popen(
                command, env=env, stdout=out, stderr=err, close_fds=False, start_new_session=True
            )

    @property
    def returncode(self) -> int | None:
        """Of the command itself."""
        return self.child.poll() if self.child else None

    def wait(self, seconds: float) -> None:
        """Returns early on a signal, and when a child ends."""
        if select.select([self._woken], [], [], max(seconds, 0))[0]:
            os.read(self._woken, 1 << 16)

    def scan(self) -> list[Member]:
        """The living processes, as trees."""
        if not self.child:
            return []
        parents = self._new_processes()
        children = defaultdict(list)
        for process, parent in parents.items():
            children[parent].append(process)
        seen: set[psutil.Process] = set()

        def members(process: psutil.Process) -> list[Member]:
            # Another watch's trainer may run in a tmux server that this run started.
            if process in seen or (
                process not in self._known and self._is_marked(process) is False
            ):
                return []
            seen.add(process)
            below = [member for child in children[process.pid] for member in members(child)]
            words = self._words_if_alive(process)
            if words and WATCHER in words and parents[process] == os.getpid():
                return []  # of a worker of ours, which began as the command did
            return below if words is None else [Member(process, words, below)]

        pids = {process.pid for process in parents}
        ordered = sorted(parents, key=lambda process: parents[process] in pids)
        roots = [m for p in ordered if self._belongs(p, parents[p]) for m in members(p)]
        self._known = seen
        return roots

    def _new_processes(self) -> dict[psutil.Process, int]:
        """With their parents. We list again, since a daemon forks and exits while we look."""
        parents, listed = {}, set(psutil.pids())
        self._older &= listed
        done = set(self._older)
        while new := listed - done:
            for pid in sorted(new):
                with contextlib.suppress(psutil.Error):
                    process = psutil.Process(pid)
                    parents[process] = process.ppid()
            done, listed = done | new, set(psutil.pids())
        return parents

    def _belongs(self, process: psutil.Process, parent: int) -> bool:
        assert self.child
        try:
            session = os.getsid(process.pid)
        except OSError:
            return False
        adopted = parent == os.getpid() and session != os.getsid(0)  # our workers stay in ours
        stayed = session == self.child.pid and self.child.returncode is None
        return adopted or stayed or process in self._known or bool(self._is_marked(process))

    def _is_marked(self, process: psutil.Process) -> bool | None:
        """False if it bears only the marks of runs that began beside ours, and None if none."""
        try:
            path = process.environ().get("PATH", "").split(os.pathsep)
        except (psutil.Error, OSError):
            return None
        marks = {folder for folder in path if folder.startswith(_MARK)} - {*os.get_exec_path()}
        return self._mark in marks if marks else None

    def _words_if_alive(self, process: psutil.Process) -> list[str] | None:
        """An orphan that has ended is buried here."""
        assert self.child
        try:
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                return process.cmdline() or [process.name()]
        except (psutil.AccessDenied, psutil.ZombieProcess):
            return []
        except psutil.Error:
            return None
        if process.pid != self.child.pid or self.child.returncode is not None:
            with contextlib.suppress(ChildProcessError):
                pid, status = os.waitpid(process.pid, os.WNOHANG)
                if pid:
                    self.orphans_ended[pid] = os.waitstatus_to_exitcode(status)
        return None

    def send(self, number: int, among: Callable[[list[Member]], Iterable[Member]] = walk) -> None:
        """To the command's own process group at once, and then to the others that `among` picks."""
        group = self.child.pid if self.child and self.child.returncode is None else None
        if group:
            signal_group(group, number)
        for member in list(among(self.scan())):
            if member.group != group:
                member.send(number)
