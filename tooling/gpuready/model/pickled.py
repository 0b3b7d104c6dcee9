"""What a pytorch_model.bin holds, from the opcodes of its pickle. Nothing in it is run."""

from __future__ import annotations

import pickletools
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any, NamedTuple

from gpuready.base.commands import short_path
from gpuready.model.errors import Damaged

_STORAGES = {
    "Double": ("F64", 8), "Float": ("F32", 4), "Half": ("F16", 2), "BFloat16": ("BF16", 2),
    "Long": ("I64", 8), "Int": ("I32", 4), "Short": ("I16", 2), "Char": ("I8", 1),
    "Byte": ("U8", 1), "Bool": ("BOOL", 1),
}  # fmt: skip
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # how files began before torch 1.6 made them zips
_LARGEST_PICKLE = 100_000_000
_MISREAD = (ValueError, LookupError, TypeError, EOFError)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = ("BININT", "LONG", "BINUNICODE", "SHORT_BINUNICODE", "BINFLOAT", "BINSTRING")


class PickledTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    storage: str
    storage_bytes: int


class _Unfamiliar(Exception):
    """The pickle is sound, but holds more than the plain tensors that we can follow."""


def read_pickled(path: Path) -> dict[str, PickledTensor]:
    """Empty if the file is whole, but does not show its tensors."""
    shown = short_path(path)
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
            file.seek(0)
            return _read_zip(file) if zipped else _read_legacy(file, path.stat().st_size)
    except _Unfamiliar:
        return {}
    except (zipfile.BadZipFile, zlib.error, RuntimeError, *_MISREAD) as error:
        raise Damaged(f"{shown} is cut short, or is not a PyTorch checkpoint") from error


def _read_zip(file: IO[bytes]) -> dict[str, PickledTensor]:
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if entries["data.pkl"].file_size > _LARGEST_PICKLE:
            raise _Unfamiliar
        with archive.open(entries["data.pkl"]) as pickle:
            tensors = _tensors(_describe(pickle))
    if any(entries[f"data/{t.storage}"].file_size < t.storage_bytes for t in tensors.values()):
        raise EOFError
    return tensors


def _read_legacy(file: IO[bytes], size: int) -> dict[str, PickledTensor]:
    """Five pickles, then each storage after its length."""
    if file.read(1) != b"\x80":
        raise ValueError("not a pickle")
    file.seek(0)
    magic, _version, _platform, state, _keys = (_describe(file) for _ in range(5))
    if magic != _LEGACY_MAGIC:
        raise ValueError("another program's pickle")
    tensors = _tensors(state)
    storages = {tensor.storage: 8 + tensor.storage_bytes for tensor in tensors.values()}
    if size < file.tell() + sum(storages.values()):
        raise EOFError
    return tensors


def _tensors(state: Any) -> dict[str, PickledTensor]:
    if isinstance(state, dict) and all(isinstance(t, PickledTensor) for t in state.values()):
        return {str(name): tensor for name, tensor in state.items()}
    raise _Unfamiliar


def _describe(pickle: IO[bytes]) -> Any:
    """Follows the opcodes that torch.save writes, with a name in place of each class."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def take(count: int | None = None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        taken, stack[start:] = stack[start:], []
        return taken

    for opcode, argument, _ in pickletools.genops(pickle):
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP" | "BINPERSID":
                pass
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL":
                stack.append(argument)
            case "STACK_GLOBAL":
                stack.append(" ".join(take(2)))
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_TUPLE":
                stack.append([])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" as name:
                stack.append(take(int(name[5:]) if name[5:] else None))
            case "APPEND" | "APPENDS" | "BUILD" as name:
                take(None if name == "APPENDS" else 1)
            case "SETITEM" | "SETITEMS" as name:
                items = take(2 if name == "SETITEM" else None)
                if not isinstance(stack[-1], dict):
                    raise _Unfamiliar
                stack[-1] |= zip(items[::2], items[1::2], strict=True)
            case "REDUCE":
                stack.append(_result_of(*take(2)))
            case name if name in _CONSTANTS or name.startswith(_LITERALS):
                stack.append(_CONSTANTS.get(name, argument))
            case _:
                raise _Unfamiliar
    return stack[-1]


def _result_of(function: str, arguments: list[Any]) -> Any:
    match function, arguments:
        case "collections OrderedDict", []:
            return {}
        case "torch._utils _rebuild_parameter", [tensor, *_]:
            return tensor
        case "torch._utils _rebuild_tensor_v2", [[_, str(kind), key, _, int(n), *_], _, shape, *_]:
            if storage := _STORAGES.get(kind.removeprefix("torch ").removesuffix("Storage")):
                sizes = tuple(map(int, shape))
                return PickledTensor(storage[0], sizes, str(key), n * storage[1])
    raise _Unfamiliar
