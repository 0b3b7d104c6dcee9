"""What a model's safetensors files hold, from their headers."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec

from gpuready.base.commands import short_path
from gpuready.model.errors import Damaged

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"
_LARGEST_HEADER = 100_000_000  # the format's own limit
_USUAL_HEADER = 100_000  # one read of this many bytes gets nearly any header whole

ReadRange = Callable[[int, int], bytes]  # from a start and an end to the bytes between


class Tensor(msgspec.Struct, frozen=True):
    file: str  # relative to the model's folder
    dtype: str  # as safetensors spells it: F32, F16, BF16 and so on
    shape: tuple[int, ...]
    start: int  # its bytes are file[start:end]
    end: int


class Weights(msgspec.Struct, frozen=True, dict=True):
    tensors: dict[str, Tensor]
    file_sizes: dict[str, int]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def dtype(self) -> str | None:
        """The type that most of the parameters are stored in."""
        counts: Counter[str] = Counter()
        for tensor in self.tensors.values():
            counts[tensor.dtype] += math.prod(tensor.shape)
        return counts.most_common(1)[0][0] if counts else None


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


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
    tensors = {name: tensor for file in files for name, tensor in _read_file(file).items()}
    return Weights(tensors, {file.name: file.stat().st_size for file in files})


def read_range(path: Path, start: int, end: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)


def parse_header(file: str, read: ReadRange, shown: str) -> dict[str, Tensor]:
    """The tensors of one safetensors file, on this disk or not. Errors call it `shown`."""
    head = read(0, _USUAL_HEADER)
    if head.startswith(_LFS_POINTER):
        raise Damaged(f"{shown} is a Git LFS pointer, not the weights", "run `git lfs pull` there")
    data = 8 + int.from_bytes(head[:8], "little")
    if len(head) < data <= _LARGEST_HEADER:
        head = read(0, data)
    try:
        header = msgspec.json.decode(head[8:data], type=dict[str, Any])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Damaged(f"{shown} has no valid safetensors header") from error
    if not entries:
        raise Damaged(f"{shown} holds no tensors")
    return {
        name: Tensor(file, entry.dtype, entry.shape, *(data + at for at in entry.data_offsets))
        for name, entry in entries.items()
    }


def _read_file(path: Path) -> dict[str, Tensor]:
    shown = short_path(path)
    if not path.exists():
        raise Damaged(f"{shown} is missing")
    tensors = parse_header(path.name, partial(read_range, path), shown)
    expected = max(tensor.end for tensor in tensors.values())
    if (size := path.stat().st_size) != expected:
        raise Damaged(f"{shown} has {size:,} bytes, and its header describes {expected:,}")
    return tensors
