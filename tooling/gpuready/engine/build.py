"""Building the engine through its Makefile, only when something it depends on has changed."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuready.base import process
from gpuready.base.commands import short_path
from gpuready.base.console import say
from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write, fingerprint, hash_file, locked
from gpuready.engine.toolkit import Toolkit, choose_toolkit
from gpuready.machine.driver import Driver, read_driver
from gpuready.machine.gpu import Pair
from gpuready.project import Project

BACKENDS = ("cpu", "cuda", "emulated")
PROGRAM, KERNEL_CHECK = "gpuready-engine", "check-kernels"

_DEVICE_SUFFIXES = (".cu", ".cuh", ".cpp")
_SUFFIXES = (".c", ".h", *_DEVICE_SUFFIXES)
_COPIED = "copied.txt"  # lists the sources that we put in a build's folder
_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "LDFLAGS", "NVCC_FLAGS", "SANITIZE")
_INSTALL_TOOLS = process.Command("apt-get install build-essential")


class MissingTool(UserError):
    pass


class CompileError(UserError):
    pass


@dataclass(frozen=True)
class Build:
    path: Path
    backend: str
    rebuilt: bool
    architectures: tuple[int, ...] = ()

    def describe(self) -> str:
        state = "Built" if self.rebuilt else "Unchanged, so not built again:"
        return f"{state} {short_path(self.path)}"


def source_folder() -> Path:
    package = Path(__file__).parent.parent
    for folder in (package / "engine_sources", package.parent.parent / "engine"):
        if (folder / "Makefile").exists():
            return folder
    raise UserError("this copy of gpuready lacks the engine's sources", "install gpuready again")


def capabilities(driver: Driver) -> list[Pair]:
    return [gpu.capability for gpu in driver.visible or driver.nvml.gpus if gpu.capability]


def build_folder(project: Project, sources: Path) -> Path:
    """Each folder of sources, compiler and set of flags has its own."""
    compiler = _require(os.environ.get("CC", "cc"))
    flags = [os.environ.get(name) for name in _FLAG_VARIABLES]
    # A folder without that list could hold sources that are gone, so its name is in the key.
    identity = fingerprint(sources, compiler, flags, platform.machine(), _COPIED)
    return project.state("engine", identity)


def build(
    project: Project,
    backend: str = "cpu",
    *,
    force: bool = False,
    arch: Sequence[str] = (),
    sources: Path | None = None,
    driver: Driver | None = None,
) -> Build:
    """`arch` lists CUDA targets such as "86", or is ("all",); by default, the local GPUs'."""
    sources = sources or source_folder()
    _require("make")
    folder = build_folder(project, sources)
    # The rest of what this back end's own objects depend on.
    inputs: list[object] = [] if backend == "cpu" else [_require(os.environ.get("CXX", "g++"))]
    environment: dict[str, str | None] = {"MAKEFLAGS": None}
    targets: tuple[int, ...] = ()
    if backend == "cuda":
        driver = driver or read_driver()
        toolkit = choose_toolkit(project, driver.cuda_version, capabilities(driver))
        targets = _chosen_targets(toolkit, arch) or toolkit.targets(capabilities(driver))
        inputs += [toolkit, targets]
        environment |= _cuda_environment(toolkit, targets)

    files = {str(file.relative_to(sources)): hash_file(file) for file in _source_files(sources)}
    out = folder / "out" / backend
    stamp, key = out / "inputs", fingerprint(files, inputs)
    with locked(folder / "lock", "building the engine"):
        whole = (out / PROGRAM).exists() and (out / KERNEL_CHECK).exists()
        if not force and whole and _read(stamp) == key:
            return Build(out / PROGRAM, backend, False, targets)
        say(f"Building the {backend} engine...")
        atomic_write(stamp, "")
        # Nothing built is deleted: make replaces what is older than a source that was rewritten.
        retooled = inputs and _read(out / "tools") not in ("", fingerprint(inputs))
        again = [name for name in files if force or (retooled and name.endswith(_DEVICE_SUFFIXES))]
        _mirror(sources, files, folder / "sources", again)
        atomic_write(out / "tools", fingerprint(inputs))
        _make(folder / "sources", backend, environment)
        atomic_write(stamp, key)
    return Build(out / PROGRAM, backend, True, targets)


def _require(tool: str) -> str:
    """The tool's version, which is part of the cache key."""
    try:
        command = shlex.split(tool)
    except ValueError as error:
        raise UserError(
            f"the compiler {tool} has an unclosed quote", "correct CC or CXX"
        ) from error
    if not command or not shutil.which(command[0]):
        raise MissingTool(f"building the engine needs {tool}, which is missing", _INSTALL_TOOLS)
    return tool + process.run([*command, "--version"]).stdout


def _chosen_targets(toolkit: Toolkit, arch: Sequence[str]) -> tuple[int, ...]:
    if list(arch) == ["all"]:
        return toolkit.architectures
    known = {str(number): number for number in toolkit.architectures}
    try:
        return tuple(sorted({known[name.removeprefix("sm_").replace(".", "")] for name in arch}))
    except KeyError as error:
        raise UserError(
            f"{toolkit.nvcc} cannot target {error}", f"use all, or some of: {', '.join(known)}"
        ) from None


def _cuda_environment(toolkit: Toolkit, targets: Sequence[int]) -> dict[str, str]:
    # NVIDIA's wheels put the runtime in lib/, where their own nvcc does not look.
    libraries = [str(toolkit.nvcc.parent.parent / "lib"), os.environ.get("LIBRARY_PATH")]
    return {
        "NVCC": str(toolkit.nvcc),
        "CUDA_ARCH": " ".join(map(str, targets)),
        "LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
    }


def _source_files(folder: Path) -> list[Path]:
    return [
        file for file in folder.rglob("*") if file.suffix in _SUFFIXES or file.name == "Makefile"
    ]


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def _mirror(sources: Path, files: dict[str, str], copy: Path, again: Sequence[str]) -> None:
    """make cannot cope with spaces in paths, and trusts timestamps. In a copy where only changed
    files are rewritten, every path is relative and a new timestamp means new content."""
    for name in _read(copy / _COPIED).splitlines():
        if name not in files:
            (copy / name).unlink(missing_ok=True)
    atomic_write(copy / _COPIED, "\n".join(files))
    for name, digest in files.items():
        if name in again or not (copy / name).exists() or hash_file(copy / name) != digest:
            atomic_write(copy / name, (sources / name).read_bytes())


def _make(folder: Path, backend: str, environment: dict[str, str | None]) -> None:
    command = ["make", "-s", f"-j{os.cpu_count() or 1}", "BUILD=../out", f"BACKEND={backend}"]
    finished = process.run(command, cwd=folder, env=environment)
    if not finished.ok:
        lines = finished.stderr.splitlines()
        errors = [line for line in lines if "error" in line or "undefined" in line]
        raise CompileError(
            f"the {backend} engine does not compile:\n" + "\n".join(errors[:5] or lines[-5:]),
            _remedy(backend, finished.stderr),
        )


def _remedy(backend: str, errors: str) -> str:
    if re.search(r"unsupported (GNU|clang) version", errors):
        return "install a C++ compiler that this nvcc accepts, and name it, as in CXX=g++-12"
    also = {"cuda": " NVCC_FLAGS=-w", "emulated": " CXXFLAGS=-w"}.get(backend, "")
    return f"correct the source; for a warning that only your compiler gives, set CFLAGS=-w{also}"
