"""All that the tool does differently from one operating system to the next."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shlex
import signal
import stat
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs

from gpuready.base.errors import UserError

# Where Linux shows the machine. Elsewhere these files are absent, and read as empty.
ROOT = Path("/")
LINUX, POSIX = "Linux", "Linux or macOS"
_WINDOWS_MAX_PATH = 259


def name() -> str:
    return {"linux": "Linux", "darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)


def is_linux() -> bool:
    return sys.platform == "linux"


def is_windows() -> bool:
    return sys.platform == "win32"


def way_to_linux() -> str:
    return "run it on the GPU machine" + (", or in WSL" if is_windows() else "")


def require(systems: str, what: str) -> None:
    if name() not in systems.split(" or "):
        raise UserError(f"{what} needs {systems}, and this is {name()}: {way_to_linux()}")


def read_kernel_file(path: Path) -> str:
    """A file under /proc or /sys; empty if this system has none, or hides it."""
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def filesystem_type(path: Path, root: Path = ROOT) -> str:
    """Such as ext4 or nfs4; empty if this system does not say."""
    mounts = read_kernel_file(root / "proc/self/mountinfo").splitlines()
    if sys.platform != "win32":
        device = path.stat().st_dev
        for line in mounts:
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].partition(" ")[0]
    return ""


def kernel_driver(root: Path = ROOT) -> str | None:
    """The version of the nvidia module that is loaded."""
    files = ("sys/module/nvidia/version", "proc/driver/nvidia/version")
    text = next(filter(None, (read_kernel_file(root / file) for file in files)), "")
    return found[0] if (found := re.search(r"\b\d{3,}\.\d+(\.\d+)?", text)) else None


def in_wsl(root: Path = ROOT) -> bool:
    return "microsoft" in read_kernel_file(root / "proc/sys/kernel/osrelease").lower()


def in_container(root: Path = ROOT) -> bool:
    return (
        (root / ".dockerenv").exists()
        or (root / "run/.containerenv").exists()
        or (root / ".singularity.d").exists()
        or bool(re.search(r"kubepods|docker|lxc", read_kernel_file(root / "proc/1/cgroup")))
        or "KUBERNETES_SERVICE_HOST" in os.environ
    )


def total_memory(root: Path = ROOT) -> int | None:
    if is_linux():
        return _meminfo(root, "MemTotal")
    import psutil

    return int(psutil.virtual_memory().total)


def available_memory(root: Path = ROOT) -> int | None:
    """What is free, and the caches that the kernel would give up."""
    return _meminfo(root, "MemAvailable")


def keeps_peak_memory() -> bool:
    """Of each process, where the engine reads it. gVisor does not."""
    return "VmHWM" in read_kernel_file(ROOT / "proc/self/status")


def _meminfo(root: Path, field: str) -> int | None:
    found = re.search(rf"{field}:\s+(\d+) kB", read_kernel_file(root / "proc/meminfo"))
    return int(found[1]) << 10 if found else None


def cgroup_folders(controller: str, root: Path = ROOT) -> list[Path]:
    """Where limits on this process may stand: its own group and all above it, in v1 and v2."""
    top = root / "sys/fs/cgroup"
    folders = [top, top / controller]  # in a container, its own group is mounted here
    for line in read_kernel_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = top / controller if controllers else top, Path(path.lstrip("/"))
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


def program_file(program: str) -> str:
    return f"{program}.exe" if is_windows() else program


def default_python() -> str:
    """On Windows, python3 is usually a link to the Store."""
    return "python" if is_windows() else "python3"


def join_command(words: Sequence[str]) -> str:
    """As this system's shell reads it."""
    return subprocess.list2cmdline(words) if is_windows() else shlex.join(words)


def shows_escapes() -> bool:
    """Windows Terminal draws colours, and the old console prints their codes."""
    return not is_windows() or "WT_SESSION" in os.environ


def longest_path() -> int | None:
    """In characters, where there is a limit that real packages reach."""
    if sys.platform == "win32":
        import winreg

        settings = r"SYSTEM\CurrentControlSet\Control\FileSystem"
        with (
            contextlib.suppress(OSError),
            winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, settings) as key,
        ):
            if winreg.QueryValueEx(key, "LongPathsEnabled")[0]:
                return None
        return _WINDOWS_MAX_PATH
    return None


def is_descriptor(path: Path) -> bool:
    """Such as /dev/fd/1, where /dev/stdout leads."""
    return not is_windows() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd")


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    if sys.platform == "win32":
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)
    return os.pread(descriptor, size, offset)


def flush_file(path: Path) -> None:
    """Windows flushes only a file that is open for writing."""
    with path.open("r+b") if is_windows() else path.open("rb") as file:
        os.fsync(file.fileno())


def flush_disks() -> None:
    if sys.platform != "win32":
        os.sync()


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


def outlive_terminal() -> None:
    """From now on a dropped ssh session ends nothing. What would be shown there is dropped."""
    if sys.platform == "win32" or signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return

    def let_go(*_: object) -> None:
        with open(os.devnull, "wb") as nowhere:
            for stream in (1, 2):
                if stat.S_ISCHR(os.fstat(stream).st_mode):
                    os.dup2(nowhere.fileno(), stream)

    signal.signal(signal.SIGHUP, let_go)


def stop_process(pid: int, *, force: bool, whole_group: bool) -> None:
    """Ask a process to end, or with `force` kill it. One that has gone already is no error."""
    if sys.platform == "win32" or (force and whole_group):
        import psutil

        # torchrun's ranks leave its group. On Windows, a virtualenv's python starts the real one.
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(pid)
            for process in (*parent.children(recursive=True), parent):
                with contextlib.suppress(psutil.Error):
                    process.kill()
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError):
            number = signal.SIGKILL if force else signal.SIGTERM
            (os.killpg if whole_group else os.kill)(pid, number)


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


def adopt_orphans(adopt: bool) -> None:
    """Have Linux make us, and not init, the parent of our descendants' orphans."""
    if sys.platform == "linux":
        import ctypes

        set_child_subreaper = 36
        ctypes.CDLL(None).prctl(set_child_subreaper, *map(ctypes.c_ulong, (adopt, 0, 0, 0)))


def signal_group(group: int, number: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(group, number)


def ignores_signal(pid: int, number: int) -> bool:
    mask = re.search(r"SigIgn:\s*(\w+)", read_kernel_file(Path(f"/proc/{pid}/status")))
    return bool(mask and int(mask[1], 16) >> (number - 1) & 1)


def file_behind(pid: int, descriptor: int) -> tuple[Path, bool] | None:
    """The file that a process has open there, if Linux shows one, and whether it appends to it."""
    flags = re.search(r"flags:\s*(\d+)", read_kernel_file(Path(f"/proc/{pid}/fdinfo/{descriptor}")))
    with contextlib.suppress(OSError):
        path = Path(f"/proc/{pid}/fd/{descriptor}").readlink()
        if flags and path.is_absolute() and path.is_file():
            return path, bool(int(flags[1], 8) & os.O_APPEND)
    return None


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
