"""Nested training state as safetensors and JSON, so that resuming never unpickles anything."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

STATE_VERSION = 1


def save_state(state: dict[str, Any], folder: Path) -> None:
    tensors: dict[str, Any] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensors[name := str(len(tensors))] = value.detach().to("cpu", copy=True).contiguous()
            return {"tensor": name}
        if isinstance(value, dict):  # as pairs, because an optimizer's keys are numbers
            return {"dict": [[key, encode(item)] for key, item in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": [encode(item) for item in value]}
        return [encode(item) for item in value] if isinstance(value, list) else value

    (folder / "state.json").write_text(
        json.dumps({"version": STATE_VERSION, "state": encode(state)}), encoding="utf-8"
    )
    safetensors.torch.save_file(tensors, folder / "state.safetensors")


def load_state(folder: Path) -> dict[str, Any]:
    stored = json.loads((folder / "state.json").read_bytes())
    if stored["version"] > STATE_VERSION:
        raise ValueError(f"{folder} was written by a newer gpuready")
    tensors = safetensors.torch.load_file(folder / "state.safetensors")

    def decode(value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return tensors[name].clone()
            case {"dict": pairs}:
                return {key: decode(item) for key, item in pairs}
            case {"tuple": items}:
                return tuple(map(decode, items))
            case list():
                return list(map(decode, value))
        return value

    state: dict[str, Any] = decode(stored["state"])
    return state
