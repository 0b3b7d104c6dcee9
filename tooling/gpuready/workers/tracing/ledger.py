"""Counting the tensors that are alive, apart for those that grow with the batch."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpuready.workers.messages.memory import Moment


@dataclass(eq=False)
class Entry:
    part: str
    size: int
    copies: int = 1  # it also stands for its like in the layers that are skipped


class Ledger(TorchDispatchMode):  # type: ignore[misc]
    """`rows` is a prime that divides none of the model's sizes, so it marks a batch's tensors."""

    def __init__(self, rows: int, vocabulary: int, weights: list[Any]):
        super().__init__()
        self._rows, self._vocabulary = rows, vocabulary
        self._seen: weakref.WeakKeyDictionary[Any, Entry | None] = weakref.WeakKeyDictionary(
            {weight.untyped_storage(): None for weight in weights}
        )
        self._moments: set[tuple[int, ...]] = set()
        self._is_rising = False
        self.live = dict.fromkeys(Moment.__annotations__, 0)
        self.entries: list[Entry] = []
        self.is_in_head = False

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, torch.Tensor):
                self._count(tensor)
        return result

    def _count(self, tensor: Any) -> None:
        if (storage := tensor.untyped_storage()) in self._seen:
            return
        each_row, rest = divmod(storage.nbytes(), self._rows)
        is_logits = self.is_in_head and tensor.shape[-1:] == (self._vocabulary,)
        entry = Entry("logits" if is_logits else "activations", each_row)
        self.entries.append(entry := Entry("fixed", storage.nbytes()) if rest else entry)
        self._seen[storage] = entry
        self.add(entry.part, entry.size)
        weakref.finalize(storage, self._release, entry)

    def entry_of(self, tensor: Any) -> Entry | None:
        return self._seen.get(tensor.untyped_storage())

    def _release(self, entry: Entry) -> None:
        self.repeat(entry, -entry.copies)

    def repeat(self, entry: Entry, more: int) -> None:
        """Count a tensor that is still alive so many times more."""
        if entry.copies:
            entry.copies += more
            self.add(entry.part, more * entry.size)

    def add(self, part: str, amount: int) -> None:
        if amount < 0 and self._is_rising:
            self._moments.add(tuple(self.live.values()))
        self._is_rising = amount > 0 or (self._is_rising and not amount)
        self.live[part] += amount

    @property
    def now(self) -> Moment:
        return cast(Moment, dict(self.live))

    def peaks(self) -> list[Moment]:
        """The moments that no other exceeds in every part. Those with logits are kept apart."""
        kept: list[tuple[int, ...]] = []
        for moment in sorted({*self._moments, tuple(self.live.values())}, reverse=True):
            alike = (other for other in kept if bool(other[2]) == bool(moment[2]))
            if not any(all(map(int.__ge__, other, moment)) for other in alike):
                kept.append(moment)
        return [cast(Moment, dict(zip(self.live, moment, strict=True))) for moment in kept]
