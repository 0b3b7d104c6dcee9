"""Whether a token's embedding was ever trained, from a few rows of the weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from gpuready.model.files import ModelFiles
from gpuready.model.layers import embedding_shape
from gpuready.model.tokenizer import Tokenizer
from gpuready.model.weights import Tensor

_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_OUTPUT_LAYERS = ("lm_head", "embed_out")
_ORDINARY_ROWS, _NEIGHBOURS = 64, 16
_NEGLIGIBLE = 1e-3  # of an ordinary row's length
# Both of an ordinary row's distance from the mean.
_ALIKE = 0.05
_NEAR_THE_MEAN = 0.2  # the mean of 64 rows is itself off by an eighth

Rows = NDArray[np.float32]


def frozen_untrained_layers(
    model: ModelFiles,
    tokenizer: Tokenizer,
    token: int,
    trained: Collection[str],
    *,
    only_zero: bool,
) -> Iterator[str]:
    """The layers, not among those trained, in which the token's row is as it was initialised."""
    if (shape := embedding_shape(model.weights.shapes)) is None or token >= shape[0]:
        return
    matrices = {
        name.removesuffix(".weight"): tensor
        for name, tensor in model.weights.tensors.items()
        if tensor.shape == shape and tensor.dtype in _STORAGE
    }
    if not any(name.endswith(_OUTPUT_LAYERS) for name in matrices):  # tied to the embedding
        matrices = dict(zip(["lm_head"], matrices.values(), strict=False))
    for name, matrix in sorted(matrices.items(), key=lambda m: not m[0].endswith(_OUTPUT_LAYERS)):
        if name in trained:
            continue
        ordinary = _rows(model, matrix, shape[0] // 8, _ORDINARY_ROWS)
        (row,) = _rows(model, matrix, token, 1)
        is_zero = np.linalg.norm(row) < _NEGLIGIBLE * _usual_length(ordinary)
        judged = name.endswith(_OUTPUT_LAYERS) and not only_zero
        if is_zero or (judged and _is_like_unused(model, matrix, tokenizer, token, row, ordinary)):
            yield name.rpartition(".")[2]


def _is_like_unused(
    model: ModelFiles, matrix: Tensor, tokenizer: Tokenizer, token: int, row: Rows, ordinary: Rows
) -> bool:
    """Tokens that never occur get the same gradient in the output layer, so their rows end up
    alike. A token added after training is given the mean of the others."""
    mean = ordinary.mean(axis=0)
    spread = _usual_length(ordinary - mean)
    if np.linalg.norm(row - mean) < _NEAR_THE_MEAN * spread:
        return True
    # Reserved tokens lie beside the end token, and padding at the end of the matrix.
    firsts = (max(token - _NEIGHBOURS // 2, 0), max(matrix.shape[0] - _NEIGHBOURS, 0))
    return any(
        np.linalg.norm(other - row) < _ALIKE * spread
        for first in firsts
        for number, other in enumerate(_rows(model, matrix, first, _NEIGHBOURS), first)
        if number != token and number not in tokenizer.stop_ids
    )


def _usual_length(rows: Rows) -> float:
    return float(np.median(np.linalg.norm(rows, axis=1)))


def _rows(model: ModelFiles, matrix: Tensor, first: int, count: int) -> Rows:
    size = (matrix.end - matrix.start) // matrix.shape[0]
    start = matrix.start + first * size
    data = model.read(matrix.file, start, min(start + count * size, matrix.end))
    values = np.frombuffer(data, _STORAGE[matrix.dtype])
    if matrix.dtype == "BF16":
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32).reshape(-1, matrix.shape[1])
