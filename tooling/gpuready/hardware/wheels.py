"""The wheels that let a machine with a usual CUDA image and no network run `nox -s hardware`."""

from __future__ import annotations

import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from email.parser import BytesParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from gpuready.base import process
from gpuready.base.errors import UserError
from gpuready.catalog.builds import tested_stack
from gpuready.machine.gpu import pair

MOST_BYTES = 60_000_000
# What comes with torch, transformers, peft and accelerate, and pandas and pyarrow, for their size.
_IN_THE_IMAGE = {
    "accelerate", "filelock", "fsspec", "huggingface-hub", "jinja2", "numpy", "packaging",
    "pandas", "peft", "pip", "psutil", "pyarrow", "pyyaml", "tokenizers", "torch", "tqdm",
    "transformers", "typing-extensions",
}  # fmt: skip
_FOR_NOTEBOOKS = {"ipython", "nbformat"}  # which no part reads
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 32))]


def gather(source: Path, out: Path, python: str) -> int:
    """For that version of Python on x86-64 Linux. Returns their size in bytes."""
    # The older tested set, since an image's transformers is seldom the newest.
    stack = tested_stack(Version("2.5"), pair(python))
    assert stack
    if any(out.glob("*.whl")):  # two versions of one package would stop the installation
        raise UserError(f"{out} holds wheels already", "delete them, or name another folder")
    with tempfile.TemporaryDirectory(prefix="gpuready-") as scratch:
        _pip("wheel", "--wheel-dir", scratch, source)
        (ours,) = Path(scratch).glob("*.whl")
        wanted: set[str] = set()
        wheels: list[Path] = []
        more = {f"{name}=={pin}" for name, pin in stack.items() if name not in _IN_THE_IMAGE}
        more |= set(_needs(ours, python))
        # pip cannot be told what another machine has, so we follow the requirements ourselves.
        while not more <= wanted:
            wanted |= more
            folder = Path(scratch, str(len(wanted)))
            flags = ["--only-binary=:all:", f"--python-version={python}", f"--dest={folder}"]
            _pip("download", *flags, *(f"--platform={name}" for name in _PLATFORMS), *wanted)
            wheels = [*folder.glob("*.whl")]
            more = {need for wheel in wheels for need in _needs(wheel, python)}
        out.mkdir(parents=True, exist_ok=True)
        return sum(Path(shutil.copy(wheel, out)).stat().st_size for wheel in (ours, *wheels))


def _needs(wheel: Path, python: str) -> Iterator[str]:
    with zipfile.ZipFile(wheel) as files:
        name = min((n for n in files.namelist() if n.endswith(".dist-info/METADATA")), key=len)
        lines = BytesParser().parsebytes(files.read(name)).get_all("Requires-Dist", [])
    machine = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    machine |= {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    for need in map(Requirement, lines):
        applies = need.marker is None or need.marker.evaluate(machine)
        if applies and canonicalize_name(need.name) not in _IN_THE_IMAGE | _FOR_NOTEBOOKS:
            yield f"{need.name}{need.specifier}"


def _pip(action: str, *arguments: process.Argument) -> None:
    done = process.run([sys.executable, "-m", "pip", action, "--no-deps", *arguments])
    if not done.ok:
        raise UserError(f"pip {action} {done.ending}: {done.tail(3)}", "check pip's index")
