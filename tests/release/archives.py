"""Reading and writing the archives of what a release stored."""

import io
import os
import platform
import tarfile
from pathlib import Path

HERE = Path(__file__).parent


def this_machine():
    """As the history names it."""
    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {os.cpu_count()} cores"


def read_archive(name):
    with tarfile.open(HERE / f"{name}.tar.xz") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def write_archive(name, files):
    with tarfile.open(HERE / f"{name}.tar.xz", "w:xz") as archive:
        for path, content in sorted(files.items()):
            member = tarfile.TarInfo(path)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def unpack(files, folder):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.replace(b"/PROJECT", os.fsencode(folder)))
        if content.startswith(b"\x7fELF"):
            path.chmod(0o755)
    return folder


def files_in(folder):
    paths = (p for p in folder.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
