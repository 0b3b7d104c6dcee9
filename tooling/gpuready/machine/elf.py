"""The little that we need from a 64-bit ELF file, read from its headers alone.

pyelftools takes 35 ms to import and 18 ms for each library, which `preflight --quick` would feel.
"""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import NamedTuple

from gpuready.base.system import read_at

_MAGIC = b"\x7fELF\x02\x01"  # 64-bit, little-endian
_HEADER = struct.Struct("<32xQQ6xHHHHH")
_SEGMENT = struct.Struct("<I4xQ16xQ")
_SECTION = struct.Struct("<I20xQQ")
_PT_INTERP = 3


class _Header(NamedTuple):
    segments_at: int
    sections_at: int
    segment_size: int
    segment_count: int
    section_size: int
    section_count: int
    names_section: int


def is_whole(path: Path) -> bool:
    """False for a file that is cut short or no library at all. A stripped one is whole."""
    with path.open("rb") as file:
        header = _header(file.fileno())
    if header is None:
        return False
    return header.sections_at + header.section_size * header.section_count <= path.stat().st_size


def dynamic_loader(program: Path) -> Path | None:
    with program.open("rb") as file:
        descriptor = file.fileno()
        if header := _header(descriptor):
            for index in range(header.segment_count):
                at = header.segments_at + index * header.segment_size
                kind, offset, size = _SEGMENT.unpack(read_at(descriptor, _SEGMENT.size, at))
                if kind == _PT_INTERP:
                    return Path(os.fsdecode(read_at(descriptor, size, offset).rstrip(b"\0")))
    return None


def find_section(descriptor: int, name: bytes) -> tuple[int, int] | None:
    """A section's offset and size."""
    header = _header(descriptor)
    if header is None or not header.section_count:
        return None
    length = header.section_size * header.section_count
    table = read_at(descriptor, length, header.sections_at)
    if len(table) < length:
        return None
    sections = [_SECTION.unpack_from(table, at) for at in range(0, length, header.section_size)]
    _, names_at, names_size = sections[header.names_section]
    names = read_at(descriptor, names_size, names_at)
    return next(((at, size) for n, at, size in sections if names.startswith(name + b"\0", n)), None)


def _header(descriptor: int) -> _Header | None:
    data = read_at(descriptor, _HEADER.size, 0)
    whole = len(data) == _HEADER.size and data.startswith(_MAGIC)
    return _Header(*_HEADER.unpack(data)) if whole else None
