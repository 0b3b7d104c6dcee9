"""What a model's weight files hold, from their headers."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec

from gpuready.base.commands import short_path
from gpuready.model.errors import Damaged
from gpuready.model.layers import embedding_shape
from gpuready.model.pickled import read_pickled

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLED, PICKLED_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
_LFS_POINTER = b"version https://git-lfs"
_BNB_STATE = re.compile(r"\.weight\.((nested_)?(absmax|quant_map)$|quant_state\.)")
_LARGEST_HEADER = 100_000_000  # the format's own limit
_USUAL_HEADER = 100_000  # one read of this many bytes gets nearly any header whole

ReadRange = Callable[[int, int], bytes]  # from a start and an end to the bytes between


class Tensor(msgspec.Struct, frozen=True):
    file: str  # relative to the model's folder
    dtype: str  # as safetensors spells it: F32, F16, BF16 and so on
    shape: tuple[int, ...]
    start: int  # its bytes are file[start:end]; both are 0 if it is pickled
    end: int


class Weights(msgspec.Struct, frozen=True, dict=True):
    tensors: dict[str, Tensor]
    file_sizes: dict[str, int]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """A packed weight is given as the matrix that it stands for, without its scales.

        The header has only its size, so one side is taken to be the model's width.
        """
        shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        if not self.packed or (embedding := embedding_shape(shapes)) is None:
            return shapes
        for name in self.packed:
            tensor = self.tensors[name]
            shapes[name] = (2 * (tensor.end - tensor.start) // embedding[1], embedding[1])
        return {name: shape for name, shape in shapes.items() if not _BNB_STATE.search(name)}

    @cached_property
    def packed(self) -> set[str]:
        """The weights that bitsandbytes saved in 4 bits."""
        states = (name.partition(".quant_state.bitsandbytes__") for name in self.tensors)
        return {
            name for name, found, _ in states if found and name in self.tensors and not self.pickled
        }

    @property
    def pickled(self) -> bool:
        """Such weights show their tensors only once they are on this disk, and not always."""
        return any(not file.endswith(".safetensors") for file in self.file_sizes)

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
    return _files(folder / SINGLE, folder / INDEX)


def pickled_files(folder: Path) -> list[Path]:
    return _files(folder / PICKLED, folder / PICKLED_INDEX)


def _files(single: Path, index: Path) -> list[Path]:
    if single.exists():
        return [single]
    try:
        shards = msgspec.convert(read_json(index).get("weight_map", {}), dict[str, str])
    except msgspec.ValidationError as error:
        raise Damaged(f"{short_path(index)} does not map tensors to files") from error
    return [index.parent / name for name in sorted({*shards.values()})]


def read_weights(files: list[Path]) -> Weights:
    found = [_read_file(file) for file in files]
    # Part of the tensors would pass for a model with layers missing.
    tensors = {name: t for some in found for name, t in some.items()} if all(found) else {}
    return Weights(tensors, {file.name: file.stat().st_size for file in files})


def read_range(path: Path, start: int, end: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)


def parse_header(file: str, read: ReadRange, shown: str) -> dict[str, Tensor]:
    """The tensors of one safetensors file, on this disk or not. Errors call it `shown`."""
    head = read(0, _USUAL_HEADER)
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
    if read_range(path, 0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise Damaged(f"{shown} is a Git LFS pointer, not the weights", "run `git lfs pull` there")
    if path.suffix != ".safetensors":
        found = read_pickled(path)
        return {name: Tensor(path.name, t.dtype, t.shape, 0, 0) for name, t in found.items()}
    tensors = parse_header(path.name, partial(read_range, path), shown)
    expected = max(tensor.end for tensor in tensors.values())
    if (size := path.stat().st_size) != expected:
        raise Damaged(f"{shown} has {size:,} bytes, and its header describes {expected:,}")
    return tensors
