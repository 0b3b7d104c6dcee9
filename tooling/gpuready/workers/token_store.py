"""The tokens that the checks saw, on disk, for the trainer to read. Standard library only."""

from __future__ import annotations

import contextlib
import mmap
from array import array
from pathlib import Path

IGNORED_LABEL = -100


class TokenWriter(contextlib.ExitStack):
    def __init__(self, folder: Path):
        super().__init__()
        self._ids, self._trained, self._ends = (
            self.enter_context((folder / name).open("wb")) for name in ("ids", "trained", "ends")
        )
        self._written = 0

    def add(self, ids: array[int], trained: bytearray) -> None:
        self._written += len(ids)
        self._ids.write(ids)
        self._trained.write(trained)
        self._ends.write(array("Q", [self._written]))


class TokenReader:
    """Mapped rather than loaded, so that a corpus need not fit in memory."""

    def __init__(self, folder: Path):
        self._ids = _mapped(folder / "ids").cast("I")
        self._trained = _mapped(folder / "trained")
        self._ends = _mapped(folder / "ends").cast("Q")

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        end = self._ends[index]
        start = end - self.length(index)
        ids = list(self._ids[start:end])
        pairs = zip(ids, self._trained[start:end], strict=True)
        return {"input_ids": ids, "labels": [token if on else IGNORED_LABEL for token, on in pairs]}

    def length(self, index: int) -> int:
        return self._ends[index] - (self._ends[index - 1] if index else 0)


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        empty = not path.stat().st_size
        return memoryview(b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
