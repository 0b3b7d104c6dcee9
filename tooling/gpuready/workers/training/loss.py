"""The language-model loss, without ever holding the logits of a whole batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

_LOGITS_A_CHUNK = 2**25


def summed_loss(head: Any, config: Any, hidden: Any, targets: Any) -> Any:
    """Cross entropy of [tokens, width] against [tokens], a chunk of tokens at a time."""

    def of_chunk(states: Any, labels: Any) -> Any:
        logits = _finish(head(states), config)
        return torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum")

    size = max(_LOGITS_A_CHUNK // config.vocab_size, 1)
    is_frozen = not any(parameter.requires_grad for parameter in head.parameters())
    if is_frozen and torch.is_grad_enabled() and hidden.requires_grad:
        return _GradientFirst.apply(hidden, targets, of_chunk, size)
    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    return sum(checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks)


def _finish(logits: Any, config: Any) -> Any:
    """What Granite, Cohere and Gemma do after the head."""
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if factor := getattr(config, "logit_scale", None):
        logits = logits * factor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


class _GradientFirst(torch.autograd.Function):  # type: ignore[misc]
    """For a frozen head: each chunk's gradient is taken at once, so no logit is computed twice."""

    @staticmethod
    def forward(
        context: Any, hidden: Any, targets: Any, loss: Callable[..., Any], size: int
    ) -> Any:
        total, gradient = hidden.new_zeros((), dtype=torch.float32), torch.empty_like(hidden)
        for start in range(0, len(hidden), size):
            with torch.enable_grad():
                states = hidden[start : start + size].detach().requires_grad_()
                part = loss(states, targets[start : start + size])
            (gradient[start : start + size],) = torch.autograd.grad(part, states)
            total += part.detach()
        context.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(context: Any, scale: Any) -> tuple[Any, None, None, None]:
        (gradient,) = context.saved_tensors
        # In float32, since fp16's loss scale is itself beyond that format's range.
        return (gradient.float() * scale).to(gradient.dtype), None, None, None
