"""The tiny models that together use every feature of the engine and every tensor type."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import yaml
from gguf import GGMLQuantizationType as Type

from gpuready.engine.tiny import DENSE, Packing

# Into a third batch of the prefill, past every window, and no multiple of any tile.
POSITIONS = 531


class TinyModel(NamedTuple):
    config: dict[str, Any]
    quants: tuple[str, ...]
    packing: Packing | None  # for the types that we read but cannot write


def _read(entry: dict[str, Any]) -> TinyModel:
    quants, packing = entry.pop("quants", ["f32"]), entry.pop("packing", None)
    kinds = packing and {module: Type[name] for module, name in packing.items()}
    return TinyModel(DENSE | entry, tuple(quants), kinds)


_TABLE = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
SUITE = {name: _read(entry) for name, entry in _TABLE["models"].items()}
