"""LoRA's dropout and its first product as one operation, which keeps no copy of the input."""

from __future__ import annotations

from typing import Any

import torch


def project_with_dropout(layer: Any, share: float, inputs: Any) -> Any:
    if not layer.training:
        return torch.nn.functional.linear(inputs, layer.weight)
    return _DroppedProduct.apply(inputs, layer.weight, share)


class _DroppedProduct(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, inputs: Any, weight: Any, share: float) -> Any:
        dropped = torch.empty_like(inputs, dtype=torch.bool).bernoulli_(share)
        context.scale = 1 / (1 - share)
        context.save_for_backward(inputs, weight, dropped)
        return torch.nn.functional.linear(inputs.masked_fill(dropped, 0), weight) * context.scale

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, Any, None]:
        inputs, weight, dropped = context.saved_tensors
        gradient, dtype = gradient * context.scale, gradient.dtype
        of_weight = gradient.flatten(0, -2).T @ inputs.masked_fill(dropped, 0).flatten(0, -2).to(
            dtype
        )
        of_inputs = None
        if context.needs_input_grad[0]:
            of_inputs = (gradient @ weight.to(dtype)).masked_fill_(dropped, 0).to(inputs.dtype)
        return of_inputs, of_weight.to(weight.dtype), None
