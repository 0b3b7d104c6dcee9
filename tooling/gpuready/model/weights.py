"""What a model's safetensors files hold, from their headers."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import msgspec

from gpuready.base.commands import short_path
from gpuready.model.errors import Damaged

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"
_LARGEST_HEADER = 100_000_000  # the format's own limit


class Weights(msgspec.Struct, frozen=True):
    shapes: dict[str, tuple[int, ...]]
    file_sizes: dict[str, int]

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's JSON files; empty if it has none."""
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise Damaged(f"{short_path(path)} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise Damaged(f"{short_path(path)} does not hold a JSON object")
    return content


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the model needs, present or not; empty if it names none."""
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    return [
        folder / name
        for name in sorted({*read_json(folder / INDEX).get("weight_map", {}).values()})
    ]


def read_weights(files: list[Path]) -> Weights:
    shapes = {name: shape for file in files for name, shape in _read_shapes(file).items()}
    return Weights(shapes, {file.name: file.stat().st_size for file in files})


def _read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    name = short_path(path)
    if not path.exists():
        raise Damaged(f"{name} is missing")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise Damaged(
                f"{name} is a Git LFS pointer, not the weights", "run `git lfs pull` there"
            )
        file.seek(0)
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(length) if length <= _LARGEST_HEADER else b"")
            header.pop("__metadata__", None)
            expected = 8 + length + max(tensor["data_offsets"][1] for tensor in header.values())
            shapes = {key: tuple(tensor["shape"]) for key, tensor in header.items()}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Damaged(f"{name} has no valid safetensors header") from error
    if (size := path.stat().st_size) != expected:
        raise Damaged(f"{name} has {size:,} bytes, and its header describes {expected:,}")
    return shapes
