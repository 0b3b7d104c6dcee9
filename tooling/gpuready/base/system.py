"""All that the tool does differently from one operating system to the next."""

from __future__ import annotations

import contextlib
import os
import platform
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

# Where Linux shows the machine. Elsewhere these files are absent, and read as empty.
ROOT = Path("/")


def read_kernel_file(path: Path) -> str:
    """A file under /proc or /sys; empty if this system has none, or hides it."""
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def filesystem_type(path: Path, root: Path = ROOT) -> str:
    """Such as ext4 or nfs4; empty if this system does not say."""
    mounts = read_kernel_file(root / "proc/self/mountinfo").splitlines()
    device = path.stat().st_dev
    for line in mounts:
        if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return line.partition(" - ")[2].partition(" ")[0]
    return ""


def cgroup_folders(controller: str, root: Path = ROOT) -> list[Path]:
    """Where limits on this process may stand: its own group and all above it, in v1 and v2."""
    top = root / "sys/fs/cgroup"
    folders = [top, top / controller]  # in a container, its own group is mounted here
    for line in read_kernel_file(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = top / controller if controllers else top, Path(name.lstrip("/"))
            folders += [mount / above for above in (group, *group.parents)]
    return list(dict.fromkeys(folders))


def allowed_processors() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def processor_name() -> str:
    for line in read_kernel_file(ROOT / "proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(": ")[2]
    return platform.machine()


def is_apple_silicon() -> bool:
    return (platform.system(), platform.machine()) == ("Darwin", "arm64")


def is_root() -> bool:
    return sys.platform != "win32" and os.geteuid() == 0


def python_in(environment: Path) -> Path:
    """The interpreter of a virtualenv or a conda environment."""
    if sys.platform != "win32":
        return environment / "bin/python"
    is_conda = (environment / "conda-meta").is_dir()
    return environment / ("python.exe" if is_conda else "Scripts/python.exe")


def cache_folder() -> Path:
    return platformdirs.user_cache_path("gpuready", appauthor=False)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C and SIGTERM wait until the block is over, where signals can be held back."""
    if sys.platform == "win32":
        yield
    else:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def stop_process(pid: int, *, force: bool, whole_group: bool) -> None:
    """Ask a process to end, or with `force` kill it. One that has gone already is no error."""
    with contextlib.suppress(ProcessLookupError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            number = signal.SIGKILL if force else signal.SIGTERM
            (os.killpg if whole_group else os.kill)(pid, number)


def group_exists(pid: int) -> bool:
    """Whether the process group that `pid` led still has a member that runs."""
    import psutil

    if sys.platform == "win32":
        return bool(psutil.pid_exists(pid))
    for process in psutil.process_iter(["status"]):
        with contextlib.suppress(OSError):
            # A container often has no init to bury its zombies.
            if os.getpgid(process.pid) == pid and process.info["status"] != psutil.STATUS_ZOMBIE:
                return True
    return False


def channel_to(screen: int) -> tuple[int, int]:
    """Our end and a program's. If `screen` is a terminal so is this, so that bars still draw."""
    if sys.platform != "win32" and os.isatty(screen):
        import tty

        with contextlib.suppress(OSError):
            ours, theirs = os.openpty()
            tty.setraw(theirs)  # the real terminal translates line ends
            copy_window_size(screen, ours)
            return ours, theirs
    return os.pipe()


def copy_window_size(source: int, target: int) -> None:
    if sys.platform != "win32":
        import fcntl
        import termios

        with contextlib.suppress(OSError):
            fcntl.ioctl(
                target, termios.TIOCSWINSZ, fcntl.ioctl(source, termios.TIOCGWINSZ, bytes(8))
            )


def would_block(screen: int) -> bool:
    """Whether its reader has fallen behind."""
    import select

    return sys.platform != "win32" and not select.select([], [screen], [], 0)[1]


@contextlib.contextmanager
def passing_signals(pid: int, on_resize: Callable[[], None]) -> Iterator[dict[int, float]]:
    """Pass our signals on to the process group that `pid` leads, and note when each last came."""
    received: dict[int, float] = {}

    def pass_on(number: int, _: object) -> None:
        received[number] = time.monotonic()
        with contextlib.suppress(OSError):
            if sys.platform == "win32":  # where Ctrl-C reaches it anyway
                return
            if number == signal.SIGWINCH:
                on_resize()
            if number == signal.SIGTSTP:  # which a group without a terminal would ignore
                os.killpg(pid, signal.SIGSTOP)
                os.kill(os.getpid(), signal.SIGSTOP)
            elif number in (signal.SIGUSR1, signal.SIGUSR2):  # which would end its helpers
                os.kill(pid, number)
            else:
                os.killpg(pid, number)

    names = ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "WINCH", "TSTP", "CONT")
    numbers = filter(None, (getattr(signal, f"SIG{name}", None) for name in names))
    # What nohup has us ignore, the program ignores too.
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def oom_kills() -> int | None:
    """How many processes the kernel has killed in our control group for want of memory."""
    groups = [
        line.split(":", 2) for line in read_kernel_file(ROOT / "proc/self/cgroup").split("\n")
    ]
    own = [group[2] for group in groups if len(group) == 3 and group[1] in ("", "memory")]
    for group in (*own, ""):
        for file in (f"{group}/memory.events", f"memory/{group}/memory.oom_control"):
            for line in read_kernel_file(ROOT / f"sys/fs/cgroup/{file}").splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
    return None


def largest_child_memory() -> int | None:
    """The peak resident bytes of the largest process that we have waited for."""
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return peak if sys.platform == "darwin" else peak << 10
