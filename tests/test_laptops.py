"""What is done before renting, with the calls that a Mac or Windows lacks taken away."""

import errno
import fcntl
import os
import re
import signal
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import gpuready as package
from gpuready.base import system
from gpuready.base.errors import UserError
from gpuready.base.process import quote
from gpuready.findings import failed
from gpuready.repair.choice import Machine
from gpuready.repair.plan import Installed, Preferences, make_plan
from gpuready.repair.staging import Stager
from standins.project import chat, write_lines

LINUX_ONLY = ("sched_getaffinity", "posix_fadvise")
POSIX_ONLY = ("killpg", "getpgid", "geteuid", "pread", "sync", "major", "minor", "openpty")


def pretend(monkeypatch, platform):
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(system, "read_kernel_file", lambda _: "")
    for name in LINUX_ONLY + POSIX_ONLY * (platform == "win32"):
        monkeypatch.delattr(os, name)
    if platform == "win32":
        monkeypatch.delattr(signal, "pthread_sigmask")
        for module in ("fcntl", "termios", "resource", "tty"):
            monkeypatch.setitem(sys.modules, module, None)
        monkeypatch.setattr(os, "fsync", fsync_as_on_windows)


def fsync_as_on_windows(descriptor):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Bad file descriptor")


@pytest.fixture(params=["darwin", "win32"])
def laptop(request, monkeypatch):
    import filelock  # noqa: F401  # these choose their own calls as they are imported
    import psutil  # noqa: F401

    pretend(monkeypatch, request.param)
    return request.param


def test_all_that_comes_before_renting_works(gpuready, small_project, warm_workers, laptop):
    small_project.recipe.unlink()
    small_project.edit("config.json", max_position_embeddings=2048)
    write_lines(small_project.root / "raw/chats.jsonl", map(chat, range(40)))
    assert "--for-gpu" in gpuready("init", "--model", "model", "--data", "raw").out
    assert gpuready("prepare", "--json").json["train"] == 32
    assert "<|im_end|>" in gpuready("inspect").out
    assert gpuready("explain", "torch.arch").code == 0
    Path("run.log").write_text("OSError: [Errno 28] No space left on device\n")
    assert gpuready("diagnose", "run.log", "--json").json["cause"] == "host.disk"
    result = gpuready("preflight", "--for-gpu", "RTX 4090", "--python", warm_workers, "--json")
    assert (result.raised, result.check("run.memory")["status"]) == ({}, "pass")
    assert result.json["next"] == "on that machine, run gpuready all"


@pytest.mark.parametrize(
    "command",
    ["all", "fix-torch", "gpu-check", "build", "regress", "bench", "generate", "hardware"],
)
def test_what_needs_linux_says_so_in_one_line(gpuready, laptop, command):
    result = gpuready(command)
    assert result.code == 1
    assert re.fullmatch(f"error: {command} needs Linux, and this is .*\n", result.err)


def test_windows_is_never_ready_for_a_run_that_train_refuses(gpuready, small_project, monkeypatch):
    pretend(monkeypatch, "win32")
    assert "needs Linux" in gpuready("train", "--device", "cpu").err
    for flags in (("--only", "gpu"), ("--only", "host", "--device", "cpu")):
        result = gpuready("preflight", "--quick", "--json", *flags)
        assert "needs Linux" in result.json["summary"]
        assert result.json["next"].endswith('preflight --for-gpu "RTX 4090"')
    assert result.json["cause"] == "host.system"


def test_a_printed_command_is_quoted_for_the_systems_shell(monkeypatch):
    pretend(monkeypatch, "win32")
    assert quote([r"C:\env\python.exe", "a b"]) == r'C:\env\python.exe "a b"'


def test_a_path_too_long_for_windows_is_refused_before_unpacking(monkeypatch):
    stager = SimpleNamespace(_site=Path("x" * 200))
    monkeypatch.setattr(system, "longest_path", lambda: 259)
    Stager._require_short_paths(stager, [zipfile.ZipInfo("y" * 58)])
    with pytest.raises(UserError, match="260 characters"):
        Stager._require_short_paths(stager, [zipfile.ZipInfo("y" * 59)])


@pytest.mark.parametrize(
    ("name", "arch", "build"),
    [("Darwin", "arm64", "2.13.0"), ("Windows", "AMD64", "2.13.0+cpu"), ("Darwin", "x86_64", None)],
)
def test_setup_knows_each_systems_wheel(name, arch, build):
    machine = Machine((3, 12), name, arch, glibc=None)
    missing = failed("torch.missing", "", None)
    plan = make_plan(missing, machine, Installed(), Preferences(whole_stack=True))
    assert (plan.build and str(plan.build), plan.notes) == (build, ())
    assert plan.build.plain if build else "Intel" in plan.reason


def test_only_the_system_module_has_linuxs_calls_and_files():
    root = Path(package.__file__).parent
    signs = re.compile(r"""["'/]proc/|pthread_sigmask|killpg|bin/python|os\.(uname|sync|pread)\b""")
    found = {
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        if signs.search(path.read_text())
    }
    # One asks Linux's own libcuda, one confines a rehearsal with Linux's Landlock, and one looks
    # for those words in torch's source.
    others = {"workers/libcuda.py", "workers/confine.py", "machine/loader.py"}
    assert found == {"base/system.py", *others}
