"""All that the tool does differently from one operating system to the next."""

from __future__ import annotations

import contextlib
import os
import platform
import signal
import sys
from collections.abc import Iterator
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
