"""Converting a transformers folder to GGUF, one tensor at a time and without torch."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

import gguf
import numpy as np
from gguf import MODEL_TENSOR
from gguf import GGMLQuantizationType as Type

from gpuready.base.commands import short_path
from gpuready.base.console import progress
from gpuready.base.errors import UserError
from gpuready.base.files import replacing
from gpuready.engine.architectures import EMBEDDINGS, HEAD, Architecture, Part
from gpuready.engine.checkpoint import STORAGE, Floats, Stored, read_checkpoint
from gpuready.engine.errors import Unsupported
from gpuready.engine.vocabulary import add_tokenizer
from gpuready.model.errors import Damaged
from gpuready.model.weights import read_json

QUANTS = {"f32": Type.F32, "f16": Type.F16, "bf16": Type.BF16, "q8_0": Type.Q8_0, "q4_0": Type.Q4_0}

_EXPERTS = (MODEL_TENSOR.FFN_GATE_EXP, MODEL_TENSOR.FFN_UP_EXP, MODEL_TENSOR.FFN_DOWN_EXP)
_VOCABULARY = (MODEL_TENSOR.TOKEN_EMBD, MODEL_TENSOR.OUTPUT)
_VALUE_TYPES = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
}
_BLOCK = 32
_LARGEST_F16 = float(np.finfo(np.float16).max)


def convert(folder: Path, out: Path, quant: str, *, expert_quant: str | None = None) -> None:
    """Write `out`, with the tokenizer and chat template, so that llama.cpp can run it too."""
    if os.path.lexists(out):
        raise UserError(f"{short_path(out)} exists already", "name another file, or remove it")
    architecture = Architecture(read_json(folder / "config.json"))
    tensors = read_checkpoint(folder)
    _require_convertible(architecture, tensors)
    with replacing(out) as partial:
        writer = gguf.GGUFWriter(partial, architecture.name)
        tables = _add_settings(writer, architecture, quant)
        add_tokenizer(writer, folder, architecture.vocab)
        plan = {}
        for part in architecture.parts(tensors):
            shape = _shape(part, tensors[part.source])
            wanted = expert_quant if expert_quant and part.role in _EXPERTS else quant
            plan[part] = kind = _type_for(part.role, shape, QUANTS[wanted])
            size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
            writer.add_tensor_info(part.name, shape, np.dtype(np.float32), size, kind)
        for name, table in tables.items():
            writer.add_tensor_info(f"{name}.weight", table.shape, table.dtype, table.nbytes)

        with contextlib.closing(writer), progress("Converting", len(plan), "tensors") as bar:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for part, kind in plan.items():
                values = _values(part, tensors[part.source], architecture.config.head_dim)
                _require_in_range(part, values, kind)
                writer.write_tensor_data(gguf.quantize(values, kind))
                bar.update()
            for table in tables.values():
                writer.write_tensor_data(table)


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
    if wanted in (Type.Q8_0, Type.Q4_0) and shape[-1] % _BLOCK:
        return Type.F16
    if wanted == Type.Q4_0 and role in _VOCABULARY:  # the head's errors go unaveraged
        return Type.Q8_0
    return wanted


def _shape(part: Part, stored: Stored) -> tuple[int, ...]:
    if part.half is None:
        return stored.header.shape
    experts, rows, cols = stored.header.shape
    return experts, rows // 2, cols


def _values(part: Part, stored: Stored, head_dim: int) -> Floats:
    values = stored.load()
    if part.half is not None:
        values = np.split(values, 2, axis=1)[part.half]
    if part.interleave_heads:
        if len(values) % head_dim:
            raise Damaged(f"{part.source} has {len(values)} rows, but a head has {head_dim}")
        halves = values.reshape(-1, 2, head_dim // 2, *values.shape[1:])
        values = halves.swapaxes(1, 2).reshape(values.shape)
    return np.ascontiguousarray(values)


def _require_in_range(part: Part, values: Floats, kind: Type) -> None:
    """Quantizing would turn a diverged run's NaN into an ordinary-looking number."""
    largest = max(values.max(), -values.min())
    if not np.isfinite(largest):
        raise Damaged(f"{part.source} holds NaN or infinity", "use an earlier checkpoint")
    if largest > _LARGEST_F16 and kind not in (Type.F32, Type.BF16):
        raise Unsupported(f"{part.source} as {kind.name}: it holds {largest:g}", "use bf16 or f32")
