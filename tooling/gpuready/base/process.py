"""The one place that starts programs: argument lists in, never a shell."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gpuready.base.errors import UserError
from gpuready.base.lifeline import StopFiles, lifeline
from gpuready.base.system import join_command, stop_process

if TYPE_CHECKING:
    from gpuready.base.relay import Relay

Argument = str | os.PathLike[str]

# These would make another interpreter import this one's packages.
_SCRUBBED = ("PYTHONPATH", "PYTHONHOME")
_OWN_PATH = [os.path.abspath(f) for f in os.environ.get("PYTHONPATH", "").split(os.pathsep) if f]
_GRACE_SECONDS = 5
_KILLED = -9  # the return code after SIGKILL


@dataclass(frozen=True)
class Finished:
    returncode: int
    stdout: str
    stderr: str
    timed_out: bool = False
    forwarded: int | None = None  # the signal that we passed on to it

    @property
    def ok(self) -> bool:
        return self.returncode == 0 and not self.timed_out

    @property
    def ending(self) -> str:
        """How the program ended, to follow its name in a sentence."""
        if self.timed_out:
            return "ran out of time"
        if self.returncode < 0:
            return f"was killed by signal {-self.returncode} ({signal.strsignal(-self.returncode)})"
        return f"exited with code {self.returncode}"

    def tail(self, lines: int = 1) -> str:
        """The last words of the program, which usually say what went wrong."""
        return "\n".join((self.stderr.strip() or self.stdout.strip()).splitlines()[-lines:])


class Command(str):
    """A remedy that can be pasted into a shell, as opposed to one in words."""


def quote(command: Sequence[Argument]) -> Command:
    return Command(join_command([os.fspath(word) for word in command]))


def run(
    command: Sequence[Argument],
    *,
    env: Mapping[str, str | None] | None = None,
    cwd: Path | None = None,
    stdin: str | None = None,
    timeout: float | None = None,
    show: bool = False,
    on_line: Callable[[str], None] | None = None,
    stop_files: StopFiles | None = None,
    relay: Relay | None = None,
) -> Finished:
    """Run a program to its end. Its failure is a result; only failing to start it raises.

    `env` changes the inherited environment, where None removes a variable. With `show` the
    program writes straight to our stderr, and nothing is captured. `on_line` gets each line of
    stdout as it comes, and cannot be combined with a time limit. With `stop_files`, the first
    Ctrl-C or SIGTERM only asks the program to stop, and we wait while it saves its work. What is
    shown passes through `relay`, if there is one. A program whose output we read ends when we do.
    """
    changed = {**os.environ, **dict.fromkeys(_SCRUBBED), **own_path(command[0]), **(env or {})}
    own_group = timeout is not None or stop_files is not None
    sys.stderr.flush()
    shown = relay.channels() if relay else contextlib.nullcontext((2, 2))
    with _starting(command), shown as (screen, _):
        child = subprocess.Popen(
            command,
            env={name: value for name, value in changed.items() if value is not None},
            cwd=cwd,
            stdin=subprocess.DEVNULL if stdin is None else subprocess.PIPE,
            stdout=screen if show else subprocess.PIPE,
            stderr=screen if show else subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            # A group of its own lets a time limit end the program's children too.
            start_new_session=own_group,
        )
    forwarded: list[int] = []
    try:
        with contextlib.ExitStack() as stack:
            if relay or not show:
                tied = lifeline(child.pid, whole_group=own_group, files=stop_files)
                ask_to_stop = stack.enter_context(tied)
                if stop_files:
                    forwarded = stack.enter_context(_forwarding(ask_to_stop))
            stdout, stderr = (
                _follow(child, stdin, on_line) if on_line else child.communicate(stdin, timeout)
            )
    except subprocess.TimeoutExpired:
        stdout, stderr = _end(child, force=True, whole_group=True)
        return Finished(_KILLED, stdout, stderr, timed_out=True)
    except BaseException:
        _end(child, force=bool(forwarded), whole_group=own_group)  # it has been asked already
        raise
    finally:
        if relay:
            relay.drain()
    return Finished(
        child.returncode, stdout or "", stderr or "", forwarded=next(iter(forwarded), None)
    )


def own_path(program: Argument) -> dict[str, str]:
    """After `pip install --target`, PYTHONPATH is a part of our own interpreter's environment."""
    if Path(__file__).resolve().parents[2] not in (Path(folder).resolve() for folder in _OWN_PATH):
        return {}
    # In the same folder too, since every virtualenv's Python is a link to one file.
    ours, theirs = Path(sys.executable), Path(program).absolute()
    is_ours = (
        ours.parent.resolve() == theirs.parent.resolve() and ours.resolve() == theirs.resolve()
    )
    return {"PYTHONPATH": os.pathsep.join(_OWN_PATH)} if is_ours else {}


@contextlib.contextmanager
def _starting(command: Sequence[Argument]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot run {os.fspath(command[0])}: {error.strerror}",
            "install it, or correct its path",
        ) from error


@contextlib.contextmanager
def _forwarding(ask_to_stop: Callable[[], None]) -> Iterator[list[int]]:
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        with contextlib.suppress(OSError):  # not through sys.stderr, which may be mid-write
            os.write(2, b"\nStopping. Any training step that has begun is saved first.\n")
        ask_to_stop()

    numbers = (signal.SIGINT, signal.SIGTERM)
    before = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _follow(
    child: subprocess.Popen[str], stdin: str | None, on_line: Callable[[str], None]
) -> tuple[str, str]:
    """`communicate`, with stdout taken away from it so that we can read that as it comes."""
    assert child.stdout is not None
    output, child.stdout = child.stdout, None
    rest: list[str] = []
    others = threading.Thread(target=lambda: rest.append(child.communicate(stdin)[1]), daemon=True)
    others.start()
    lines = []
    with output:
        for line in output:
            lines.append(line)
            on_line(line)
    others.join()
    return "".join(lines), rest[0]


def _end(child: subprocess.Popen[str], *, force: bool, whole_group: bool) -> tuple[str, str]:
    """Stop a child, but never wait for long: one stuck in a GPU driver cannot be killed."""
    stop_process(child.pid, force=force, whole_group=whole_group)
    try:
        stdout, stderr = child.communicate(timeout=1 if force else _GRACE_SECONDS)
    except (subprocess.TimeoutExpired, ValueError):
        child.kill()
        return "", ""
    return stdout or "", stderr or ""
