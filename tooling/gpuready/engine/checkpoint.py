"""The tensors of a safetensors checkpoint as NumPy arrays, without torch."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuready.base.files import atomic_open
from gpuready.model.weights import read_weights, weight_files

Floats = NDArray[np.float32]

# NumPy has no bfloat16, which is also why the safetensors library cannot do this for us.
STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Stored:
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def load(self) -> Floats:
        raw = np.memmap(self.file, STORAGE[self.dtype], "r", self.offset, self.shape)
        if self.dtype == "BF16":
            raw = np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
        return np.asarray(raw, dtype=np.float32)


def read_checkpoint(folder: Path) -> dict[str, Stored]:
    files = weight_files(folder)
    read_weights(files)  # raises for a damaged file
    tensors = {}
    for file in files:
        with file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                offset = stream.tell() + entry["data_offsets"][0]
                tensors[name] = Stored(file, offset, entry["dtype"], tuple(entry["shape"]))
    return tensors


def write_checkpoint(path: Path, tensors: Mapping[str, Floats]) -> None:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        span = [end, end := end + tensor.nbytes]
        entries[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": span}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with atomic_open(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines(tensor.tobytes() for tensor in tensors.values())
