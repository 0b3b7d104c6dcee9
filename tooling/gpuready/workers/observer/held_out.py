"""The examples that a trainer holds out, as its own tokens and labels, for `evaluate`."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any

from gpuready.workers.messages.observer import HeldOut

_KEPT = ("input_ids", "labels", "attention_mask")


def read_held_out(trainer: Any, most: int) -> HeldOut:
    """The same sample each time, without the examples that it also trains on."""
    held = trainer.eval_dataset
    parts = held.values() if isinstance(held, dict) else [] if held is None else [held]
    rows = [row for part in parts for row in _rows(part)]
    is_sized = hasattr(trainer.train_dataset, "__len__")  # a stream may have no end
    trained = {_digest(row) for row in _rows(trainer.train_dataset)} if rows and is_sized else ()
    fresh = [n for n, row in enumerate(rows) if _digest(row) not in trained]
    chosen = sorted(random.Random(0).sample(fresh, min(most, len(fresh))))
    return {
        "examples": [(n + 1, *_labelled(trainer, rows[n])) for n in chosen],
        "available": len(fresh),
        "leaked": len(rows) - len(fresh) if is_sized else None,
    }


def _rows(dataset: Any) -> Iterator[Any]:
    is_iterable = hasattr(dataset, "__iter__")
    rows = dataset if is_iterable else (dataset[n] for n in range(len(dataset)))
    return (row for row in rows if hasattr(row, "keys") and "input_ids" in row)


def _digest(row: Any) -> int:
    return hash(tuple(map(int, row["input_ids"])))


def _labelled(trainer: Any, row: Any) -> tuple[list[int], list[int]]:
    if "labels" not in row:  # the collator makes them
        known = {
            key: row[key] for key in row if key == "input_ids" or key.endswith(("_mask", "_masks"))
        }
        row = {
            key: value[0] for key, value in trainer.data_collator([known]).items() if key in _KEPT
        }
    mask = row["attention_mask"] if "attention_mask" in row else [1] * len(row["input_ids"])
    ids, labels = (
        [int(n) for n, real in zip(row[key], mask, strict=True) if real] for key in _KEPT[:2]
    )
    return ids, labels
