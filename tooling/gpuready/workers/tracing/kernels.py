"""Stand-ins that allocate what a GPU's kernels do, where a CPU's would allocate otherwise."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from transformers.integrations.sdpa_attention import repeat_kv
from transformers.pytorch_utils import Conv1D

from gpuready.workers.messages.training import Quantization

# bitsandbytes keeps a scale for each 64 weights: a float, or a byte if that is quantized too.
_BITS_A_WEIGHT = {False: 4 + 32 / 64, True: 4 + 8 / 64 + 32 / 64 / 256}


class _FusedAttention(torch.autograd.Function):  # type: ignore[misc]
    """It keeps its inputs and output, whatever the dropout and the width of the values."""

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any) -> Any:
        rows, heads, length, _ = query.shape
        output = query.new_empty(rows, length, heads, value.shape[-1]).transpose(1, 2)
        sums = query.new_empty(rows, heads, length, dtype=torch.float32)
        context.save_for_backward(query, key, value, output, sums)
        return output

    @staticmethod
    def backward(context: Any, _gradient: Any) -> tuple[Any, ...]:
        inputs = context.saved_tensors[:3]
        _accumulator = torch.empty_like(inputs[0], dtype=torch.float32)
        return tuple(map(torch.empty_like, inputs))


def _sdpa(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> Any:
    dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else query.dtype
    return _FusedAttention.apply(query.to(dtype), key.to(dtype), value.to(dtype))


def attend(
    repeats_keys: bool,
    _kernel: str,
    _module: Any,
    query: Any,
    key: Any,
    value: Any,
    *_: Any,
    **__: Any,
) -> tuple[Any, None]:
    """For transformers, which then makes no mask. SDPA's is added to the trace by arithmetic."""
    groups = query.shape[1] // key.shape[1] if repeats_keys else 1
    return _sdpa(query, repeat_kv(key, groups), repeat_kv(value, groups)).transpose(1, 2), None


def _dropout(inputs: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """CUDA keeps a mask of bytes, and a CPU one of floats."""
    return torch.native_dropout(inputs, p, True)[0] if training and p else inputs


class _GroupedProduct(torch.autograd.Function):  # type: ignore[misc]
    """Of each expert with its tokens. Only in bf16, and in a recent torch, can that be traced."""

    @staticmethod
    def forward(context: Any, inputs: Any, weight: Any) -> Any:
        context.shape = inputs.shape
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return inputs.new_empty(len(inputs), weight.shape[-1])

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, Any]:
        _, weight = context.saved_tensors
        of_weight = torch.empty_like(weight) if context.needs_input_grad[1] else None
        return gradient.new_empty(context.shape), of_weight


def _grouped_mm(input: Any, weight: Any, *_: Any, **__: Any) -> Any:
    return _GroupedProduct.apply(input.to(weight.dtype), weight)


@contextlib.contextmanager
def stand_ins(device: str) -> Iterator[None]:
    replacements: dict[str, Any] = {"torch.nn.functional.scaled_dot_product_attention": _sdpa}
    if device == "cuda":
        replacements["torch.nn.functional.dropout"] = _dropout
    if importlib.util.find_spec("transformers.integrations.moe"):
        replacements["transformers.integrations.moe._grouped_mm"] = _grouped_mm
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement, create=True))
        yield


class _Dequantizing(torch.autograd.Function):  # type: ignore[misc]
    """As in bitsandbytes: the whole weight is made for each product, and nothing is kept."""

    @staticmethod
    def forward(context: Any, inputs: Any, shape: tuple[int, int]) -> Any:
        context.shape = shape
        _whole = inputs.new_empty(shape)
        return inputs.new_empty(*inputs.shape[:-1], shape[0])

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        _whole = gradient.new_empty(context.shape)
        return gradient.new_empty(*gradient.shape[:-1], context.shape[1]), None


def packed_bytes(parameters: int, quantization: Quantization) -> int:
    bits = quantization["bits"]
    return int(
        parameters * (_BITS_A_WEIGHT[quantization["double_quant"]] if bits == 4 else bits) / 8
    )


def pack(model: Any, quantization: Quantization, compute: Any) -> None:
    """Give each frozen linear layer the size and the habits of a quantized one."""

    def forward_of(shape: tuple[int, int]) -> Callable[[Any], Any]:
        return lambda inputs: _Dequantizing.apply(inputs.to(compute), shape).to(inputs.dtype)

    head = {*model.get_output_embeddings().modules()}  # peft may have wrapped it
    for module in model.modules():
        is_transposed = isinstance(module, Conv1D)  # GPT-2's
        is_linear = is_transposed or type(module) is torch.nn.Linear
        if is_linear and module not in head and not module.weight.requires_grad:
            rows, columns = module.weight.shape
            packed = torch.empty(packed_bytes(rows * columns, quantization), dtype=torch.uint8)
            module.forward = forward_of((columns, rows) if is_transposed else (rows, columns))
            module.weight = torch.nn.Parameter(packed, requires_grad=False)
