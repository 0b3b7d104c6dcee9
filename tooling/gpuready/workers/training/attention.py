"""Attention for a batch whose rows are laid end to end, with no padding between them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward


class Rows:
    """Where each row's tokens lie in the flat batch, and where in a padded one."""

    def __init__(self, lengths: Sequence[int], device: Any):
        self.count, self.longest = len(lengths), max(lengths)
        self.is_even = min(lengths) == self.longest
        spans = [torch.arange(length) for length in lengths]
        self.positions = torch.cat(spans).to(device)
        self._places = torch.cat([s + n * self.longest for n, s in enumerate(spans)]).to(device)

    def flatten(self, padded: Any) -> Any:
        """[rows, longest, ...] to [1, tokens, ...]."""
        flat = padded[:, : self.longest].flatten(0, 1)
        return (flat if self.is_even else flat.index_select(0, self._places))[None]

    def pad(self, flat: Any) -> Any:
        """[1, heads, tokens, width] to [rows, heads, longest, width]."""
        tokens = flat[0].transpose(0, 1)
        if not self.is_even:
            padded = tokens.new_zeros(self.count * self.longest, *tokens.shape[1:])
            tokens = padded.index_put_((self._places,), tokens)
        return tokens.unflatten(0, (self.count, self.longest)).transpose(1, 2)


def attend_by_row(
    kernel: str, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Any, None]:
    """Only here are the rows padded, so that one call serves them all.

    The padding comes last, where causal attention never looks, so the fused kernels need no mask.
    """
    if attention_mask is not None:
        raise ValueError("this model makes a mask of its own")
    rows = options.pop("rows", None) or Rows([query.shape[2]], query.device)
    window, mask = options.get("sliding_window") or rows.longest, None
    if kernel == "eager" or window < rows.longest:
        seen = torch.ones(rows.longest, rows.longest, dtype=torch.bool, device=query.device)
        mask = seen.tril().triu(1 - window)[None, None]
    attend = sdpa_attention_forward
    if kernel == "eager":
        attend = sys.modules[type(module).__module__].eager_attention_forward
        mask = torch.where(mask, 0, torch.finfo(query.dtype).min).to(query.dtype)
    output, _ = attend(module, *map(rows.pad, (query, key, value)), mask, **options)
    return rows.flatten(output), None
