"""Merged weights in the base model's own files, under its own names.

What transformers saves can lack parts that it never loaded, such as a vision tower or the layers
for multi-token prediction, which the base's config.json still promises to other programs.
"""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def arrange(
    saved: Path, base: list[Path], out: Path, *, prefix: str, cast: bool, untied: bool
) -> None:
    """`saved` is what transformers wrote. With `cast`, its type is that of every tensor."""
    merged = _locate(sorted(saved.glob("*.safetensors")))
    stored = _locate([file for file in base if file.suffix == ".safetensors"])
    # Old checkpoints leave out the prefix, as GPT-2's does with `transformer.`.
    sources = {n if n in stored else n.removeprefix(f"{prefix}."): n for n in merged}
    added = [name for name in sources if name not in stored]
    if len(added) > untied:  # the base is pickled, packed, or has names that we cannot match
        for file in saved.glob("model*.safetensors*"):
            file.rename(out / file.name)
    else:
        weight_map: dict[str, str] = {}
        size = 0
        for file in base:
            tensors = load_file(file)
            for name in [*filter(sources.__contains__, tensors), *added * (file == base[-1])]:
                with safe_open(merged[sources[name]], "pt") as shard:
                    new = shard.get_tensor(sources[name])
                tensors[name] = new if cast or name in added else _in_type_of(tensors[name], new)
            save_file(tensors, out / file.name, {"format": "pt"})
            weight_map |= dict.fromkeys(tensors, file.name)
            size += sum(tensor.nbytes for tensor in tensors.values())
        if [file.name for file in base] != [_SINGLE]:
            index = {"metadata": {"total_size": size}, "weight_map": weight_map}
            (out / _INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
    # safetensors makes files for their owner alone, whatever the umask.
    for file in out.glob("*.safetensors"):
        shutil.copymode(out / "config.json", file)


def _locate(files: list[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in files:
        with safe_open(file, "pt") as shard:
            found |= dict.fromkeys(shard.keys(), file)
    return found


def _in_type_of(old: Any, new: Any) -> Any:
    """A bf16 model may keep a few tensors in float32, and untouched ones must not be rounded."""
    return old if torch.equal(old.to(new.dtype), new) else new.to(old.dtype)
