"""Whether a compiled extension, such as flash-attn's, was built for the installed torch."""

from __future__ import annotations

import re
import struct
from pathlib import Path

from gpuready.base.system import read_at
from gpuready.machine import elf
from gpuready.machine.packages import Package

# Mangled names in torch's C++ namespaces.
_OF_TORCH = re.compile(rb"_Z[A-Z]*(3c10|2at|5torch|6caffe2)")
_SYMBOL = struct.Struct("<IBxH16x")  # where its name starts, its binding and type, its section


def missing_symbol(package: Package, torch: Path) -> str | None:
    """One that the package's libraries take from torch, and that this torch does not have."""
    files = (package.site / name for name in package.files if name.endswith(".so"))
    wanted = {name for file in files for name in _undefined(file) if _OF_TORCH.match(name)}
    libraries = [*(torch / "lib").glob("libc10*.so"), *(torch / "lib").glob("libtorch*.so")]
    for library in libraries if wanted else ():
        wanted -= set(_section(library, b".dynstr").split(b"\0"))
    return min(wanted).decode("ascii", "replace") if wanted and libraries else None


def _section(path: Path, name: bytes) -> bytes:
    try:
        with path.open("rb") as file:
            offset, size = elf.find_section(file.fileno(), name) or (0, 0)
            return read_at(file.fileno(), size, offset)
    except OSError:
        return b""


def _undefined(path: Path) -> list[bytes]:
    """The symbols that another library must define: global, and in no section."""
    symbols, names = _section(path, b".dynsym"), _section(path, b".dynstr")
    entries = _SYMBOL.iter_unpack(symbols[: len(symbols) - len(symbols) % _SYMBOL.size])
    starts = (start for start, kind, section in entries if kind >> 4 == 1 and not section)
    return [names[start : names.find(b"\0", start)] for start in starts]
