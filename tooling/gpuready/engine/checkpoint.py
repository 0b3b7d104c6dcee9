"""The tensors of a safetensors checkpoint as NumPy arrays, without torch."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuready.base.commands import short_path
from gpuready.base.files import atomic_open
from gpuready.model.errors import Damaged
from gpuready.model.weights import Tensor, read_weights, weight_files

Floats = NDArray[np.float32]

# NumPy has no bfloat16, which is also why the safetensors library cannot do this for us.
STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Stored:
    folder: Path
    header: Tensor

    def load(self) -> Floats:
        file, header = self.folder / self.header.file, self.header
        storage = np.dtype(STORAGE[header.dtype])
        if not 0 < math.prod(header.shape) * storage.itemsize == header.end - header.start:
            raise Damaged(f"{short_path(file)} has a tensor whose shape does not fit its bytes")
        raw = np.memmap(file, storage, "r", header.start, header.shape)
        if header.dtype == "BF16":
            raw = np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
        return np.asarray(raw, dtype=np.float32)


def read_checkpoint(folder: Path) -> dict[str, Stored]:
    tensors = read_weights(weight_files(folder)).tensors
    return {name: Stored(folder, tensor) for name, tensor in tensors.items()}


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
