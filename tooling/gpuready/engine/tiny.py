"""Tiny seeded models, written as transformers folders with no download and no torch."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import tokenizers
from gguf import GGMLQuantizationType as Type

from gpuready.base.files import atomic_write
from gpuready.engine.checkpoint import Floats, write_checkpoint
from gpuready.engine.convert import Packed
from gpuready.engine.tiny_shapes import tensor_shapes

_END = "<|end|>"
_MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he")]
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

# The sizes are no multiples of one another, so that a mixed-up stride cannot go unseen.
DENSE: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 261,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
ROUTED = DENSE | {
    "model_type": "granitemoe",
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "attention_multiplier": 0.25,
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.5,
}


Packing = Mapping[str, Type]  # by the name of a module, such as q_proj

# Where a block keeps its half-precision scales, and values that give weights of variance 1.
_SCALES = {
    Type.Q5_0: (0, [1 / 9]),
    Type.Q4_K: (0, [1 / 240, 7.5 / 240]),
    Type.Q5_K: (0, [1 / 480, 15.5 / 480]),
    Type.Q6_K: (208, [1 / 1370]),
}


def random_blocks(config: dict[str, Any], packing: Packing) -> dict[str, Packed]:
    """Random bytes are valid weights of any of these types, once their scales are sane."""
    random, packed = np.random.RandomState(1), {}
    for name, shape in tensor_shapes(config).items():
        if kind := packing.get(name.split(".")[-2]):
            length, size = gguf.GGML_QUANT_SIZES[kind]
            blocks = random.randint(0, 256, (math.prod(shape) // length, size), np.uint8)
            start, scales = _SCALES[kind]
            varied = random.uniform(0.5, 1.5, (len(blocks), 1)) * scales / shape[-1] ** 0.5
            blocks[:, start : start + 2 * len(scales)] = varied.astype("<f2").view(np.uint8)
            packed[name] = Packed(kind, blocks.reshape(shape[0], -1))
    return packed


def write_tiny(
    folder: Path, config: dict[str, Any] = ROUTED, packed: Mapping[str, Packed] | None = None
) -> Path:
    """A vocabulary too small for every byte gets no tokenizer."""
    # NumPy promises that this older generator's stream will never change.
    random = np.random.RandomState(0)

    def weights(name: str, shape: tuple[int, ...]) -> Floats:
        noise = random.standard_normal(shape)
        values = 1 + noise / 5 if "norm" in name else noise / shape[-1] ** 0.5
        if name.endswith("correction_bias"):  # or it would outweigh the router
            values = noise / 12
        return np.asarray(values, np.float32)

    tensors = {name: weights(name, shape) for name, shape in tensor_shapes(config).items()}
    for name, (kind, blocks) in (packed or {}).items():
        tensors[name] = gguf.dequantize(blocks, kind)
    write_checkpoint(folder / "model.safetensors", tensors)
    if config["vocab_size"] >= DENSE["vocab_size"]:
        _write_tokenizer(folder)
    atomic_write(folder / "config.json", json.dumps(config, indent=2))
    return folder


def _write_tokenizer(folder: Path) -> None:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens = [_END, *alphabet, *map("".join, _MERGES)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, _MERGES))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    atomic_write(folder / "tokenizer.json", tokenizer.to_str())
    settings = {"bos_token": _END, "eos_token": _END, "chat_template": _TEMPLATE}
    atomic_write(folder / "tokenizer_config.json", json.dumps(settings))
