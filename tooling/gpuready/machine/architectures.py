"""Which GPUs a library's code can run on, read from the code itself."""

from __future__ import annotations

import re
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpuready.base.system import read_at
from gpuready.machine import elf
from gpuready.machine.gpu import Pair, dotted

# `.nv_fatbin` holds one container for each source file, and a container one entry for each target.
_CONTAINER = struct.Struct("<I2xHQ")  # magic, header size, size of its entries
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, header size, payload size, architecture, flags
_CONTAINER_MAGIC = 0xBA55ED50
_PTX = 1
_EXACT_ONLY = 0x100000  # sm_90a
# A few kernels are built for extra targets. A target counts only if nearly all kernels have it.
_NEARLY_ALL = 0.8


class Architecture(NamedTuple):
    capability: Pair
    ptx: bool = False
    exact: bool = False

    @classmethod
    def parse(cls, text: str) -> Architecture:
        """From `8.6`, `9.0a` or `12.0+PTX`."""
        major, minor = map(int, re.findall(r"\d+", text))
        return cls((major, minor), text.endswith("+PTX"), text.endswith("a"))

    def __str__(self) -> str:
        return dotted(self.capability) + "a" * self.exact + "+PTX" * self.ptx

    def runs_on(self, gpu: Pair) -> bool:
        if self.exact:
            return gpu == self.capability
        return gpu >= self.capability and (self.ptx or gpu[0] == self.capability[0])


def listed(architectures: Iterable[Architecture]) -> str:
    return ", ".join(map(str, architectures))


def read_architectures(library: Path) -> tuple[Architecture, ...]:
    """Empty when the library is absent or in a form that we cannot read."""
    counts: Counter[Architecture] = Counter()
    try:
        with library.open("rb") as file:
            if section := elf.find_section(file.fileno(), b".nv_fatbin"):
                for targets in _containers(file.fileno(), *section):
                    counts.update(targets)
    except (OSError, struct.error, IndexError):
        return ()
    most = max(counts.values(), default=0)
    return tuple(sorted(target for target, count in counts.items() if count >= _NEARLY_ALL * most))


def _containers(descriptor: int, position: int, size: int) -> Iterator[set[Architecture]]:
    section_end = position + size
    while position + _CONTAINER.size <= section_end:
        magic, header, length = _CONTAINER.unpack(read_at(descriptor, _CONTAINER.size, position))
        if magic == 0:  # padding
            position += 8
            continue
        if magic != _CONTAINER_MAGIC or not header:
            raise struct.error("not a fat binary")
        position += header
        end = position + length
        targets = set()
        while position < end:
            kind, header, payload, number, flags = _ENTRY.unpack(
                read_at(descriptor, _ENTRY.size, position)
            )
            if not header:
                raise struct.error("an entry without a header")
            targets.add(Architecture(divmod(number, 10), kind == _PTX, bool(flags & _EXACT_ONLY)))
            position += header + payload
        yield targets
        position = end
