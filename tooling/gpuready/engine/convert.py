"""Converting a transformers folder to GGUF, one tensor at a time and without torch."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import MODEL_TENSOR
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from gpuready.base.commands import short_path
from gpuready.base.console import progress
from gpuready.base.errors import UserError
from gpuready.base.files import replacing
from gpuready.engine.architectures import EMBEDDINGS, HEAD, Architecture, Part
from gpuready.engine.checkpoint import STORAGE, Floats, Stored, read_checkpoint
from gpuready.engine.config import Config
from gpuready.engine.errors import Unsupported
from gpuready.engine.vocabulary import add_tokenizer
from gpuready.model.errors import Damaged
from gpuready.model.weights import read_json

QUANTS = {"f32": Type.F32, "f16": Type.F16, "bf16": Type.BF16, "q8_0": Type.Q8_0, "q4_0": Type.Q4_0}

_EXPERTS = (MODEL_TENSOR.FFN_GATE_EXP, MODEL_TENSOR.FFN_UP_EXP, MODEL_TENSOR.FFN_DOWN_EXP)
_PER_HEAD = (MODEL_TENSOR.ATTN_K_B, MODEL_TENSOR.ATTN_V_B)
_NORMS = [role for role in MODEL_TENSOR if role.name.endswith("_NORM")]
_VOCABULARY = (MODEL_TENSOR.TOKEN_EMBD, MODEL_TENSOR.OUTPUT)
_VALUE_TYPES = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
}
_BLOCK = 32
_LARGEST_F16 = float(np.finfo(np.float16).max)


class Packed(NamedTuple):
    kind: Type
    blocks: NDArray[np.uint8]


def convert(
    folder: Path,
    out: Path,
    quant: str,
    *,
    expert_quant: str | None = None,
    packed: Mapping[str, Packed] | None = None,
) -> str | None:
    """Write `out`, with any tokenizer and chat template. Returns why llama.cpp cannot run it.

    `packed` holds tensors that are quantized already, by their names in the checkpoint.
    """
    if os.path.lexists(out):
        raise UserError(f"{short_path(out)} exists already", "name another file, or remove it")
    architecture = Architecture(read_json(folder / "config.json"))
    tensors, packed = read_checkpoint(folder), packed or {}
    _require_convertible(architecture, tensors)
    with replacing(out) as partial:
        writer = gguf.GGUFWriter(partial, architecture.name)
        tables = _add_settings(writer, architecture, quant)
        obstacle = add_tokenizer(writer, folder, architecture)
        plan = {}
        for part in architecture.parts(tensors):
            shape = _shape(part, tensors, architecture)
            wanted = expert_quant if expert_quant and part.role in _EXPERTS else quant
            given = packed.get(part.sources[0])
            plan[part] = kind = given.kind if given else _type_for(part.role, shape, QUANTS[wanted])
            size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
            writer.add_tensor_info(part.name, shape, np.dtype(np.float32), size, kind)
        for name, table in tables.items():
            writer.add_tensor_info(f"{name}.weight", table.shape, table.dtype, table.nbytes)

        def stored_as(kind: Type, part: Part, source: str) -> NDArray[Any]:
            if source in packed:
                return packed[source].blocks
            values = _arrange(part, tensors[source].load(), architecture)
            _require_in_range(source, values, kind)
            return gguf.quantize(np.ascontiguousarray(values), kind)

        with contextlib.closing(writer), progress("Converting", len(plan), "tensors") as bar:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for part, kind in plan.items():
                pieces = [stored_as(kind, part, source) for source in part.sources]
                writer.write_tensor_data(np.stack(pieces) if part.stacked else pieces[0])
                bar.update()
            for table in tables.values():
                writer.write_tensor_data(table)
    return obstacle


def _require_convertible(architecture: Architecture, tensors: dict[str, Stored]) -> None:
    for name, stored in tensors.items():
        if stored.header.dtype not in STORAGE:
            raise Unsupported(f"the tensor {name}, which is {stored.header.dtype}")
    # Releases of transformers disagree on which of the two such a model uses.
    both = architecture.tied and tensors.keys() >= {HEAD, EMBEDDINGS}
    if both and not np.array_equal(tensors[HEAD].load(), tensors[EMBEDDINGS].load()):
        raise Unsupported(
            f"tie_word_embeddings with an {HEAD} that differs from the embeddings",
            "if the two were trained apart, set it to false in config.json",
        )


def _add_settings(
    writer: gguf.GGUFWriter, architecture: Architecture, quant: str
) -> dict[str, Floats]:
    """Returns those that GGUF keeps as tensors."""
    writer.add_file_type(
        gguf.LlamaFileType["ALL_F32" if quant == "f32" else f"MOSTLY_{quant.upper()}"]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    tables = {}
    for key, value in architecture.settings.items():
        if isinstance(value, list):
            tables[key] = np.array(value, np.float32)
        else:
            writer.add_key_value(f"{architecture.name}.{key}", value, _VALUE_TYPES[type(value)])
    return tables


def _type_for(role: MODEL_TENSOR, shape: tuple[int, ...], wanted: Type) -> Type:
    """workers/reference.py rounds the oracle's weights by the same rules."""
    if len(shape) == 1 or role == MODEL_TENSOR.FFN_GATE_INP:  # a router's errors pick other experts
        return Type.F32
    if wanted in (Type.Q8_0, Type.Q4_0) and (shape[-1] % _BLOCK or role in _PER_HEAD):
        return Type.F16
    if wanted == Type.Q4_0 and role in _VOCABULARY:  # the head's errors go unaveraged
        return Type.Q8_0
    return wanted


def _shape(part: Part, tensors: dict[str, Stored], architecture: Architecture) -> tuple[int, ...]:
    first = part.sources[0]
    shape = tensors[first].header.shape
    if any(tensors[source].header.shape != shape for source in part.sources):
        raise Damaged(f"{first} and the other experts of its layer differ in shape")
    if part.piece is not None or part.interleave_heads:
        try:
            shape = _cut(part, np.broadcast_to(np.float32(0), shape), architecture.config).shape
        except ValueError as error:
            raise Damaged(f"{first} has the shape {shape}, which its config rules out") from error
    return (len(part.sources), *shape) if part.stacked else shape


def _cut(part: Part, values: Floats, config: Config) -> Floats:
    if part.role in _PER_HEAD:
        plain = config.whole("qk_nope_head_dim")
        _, rank = values.shape
        heads = values.reshape(config.heads, plain + config.whole("v_head_dim"), rank)
        # The keys' matrix is applied to the queries instead, and so is transposed.
        return heads[:, plain:] if part.piece else heads[:, :plain].swapaxes(1, 2)
    if part.piece is not None:  # the halves of each expert's rows
        experts, _, cols = values.shape
        return values.reshape(experts, 2, -1, cols)[:, part.piece]
    if part.interleave_heads:
        halves = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:])
        return halves.swapaxes(1, 2).reshape(values.shape)
    return values


def _arrange(part: Part, values: Floats, architecture: Architecture) -> Floats:
    if (offset := architecture.family.norm_offset) and part.role in _NORMS:
        return values + np.float32(offset)
    return _cut(part, values, architecture.config)


def _require_in_range(name: str, values: Floats, kind: Type) -> None:
    """Quantizing would turn a diverged run's NaN into an ordinary-looking number."""
    largest = max(values.max(), -values.min())
    if not np.isfinite(largest):
        raise Damaged(f"{name} holds NaN or infinity", "use an earlier checkpoint")
    if largest > _LARGEST_F16 and kind not in (Type.F32, Type.BF16):
        raise Unsupported(f"{name} as {kind.name}: it holds {largest:g}", "use bf16 or f32")
