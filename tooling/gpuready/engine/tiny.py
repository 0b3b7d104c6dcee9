"""Tiny seeded models, written as transformers folders with no download and no torch."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from gpuready.base.files import atomic_write
from gpuready.engine.checkpoint import Floats, write_checkpoint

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


def write_tiny(folder: Path, config: dict[str, Any] = ROUTED) -> Path:
    # NumPy promises that this older generator's stream will never change.
    random = np.random.RandomState(0)

    def weights(name: str, shape: tuple[int, ...]) -> Floats:
        noise = random.standard_normal(shape)
        values = 1 + noise / 5 if "norm" in name else noise / shape[-1] ** 0.5
        return np.asarray(values, np.float32)

    tensors = {name: weights(name, shape) for name, shape in _shapes(config).items()}
    write_checkpoint(folder / "model.safetensors", tensors)
    _write_tokenizer(folder)
    atomic_write(folder / "config.json", json.dumps(config, indent=2))
    return folder


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    kind, dim, hidden = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", dim // config["num_attention_heads"])
    q, kv = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (dim,),
        "post_attention_layernorm.weight": (dim,),
    }
    for name, shape in {"q": (q, dim), "k": (kv, dim), "v": (kv, dim), "o": (dim, q)}.items():
        layer[f"self_attn.{name}_proj.weight"] = shape
        if config.get("attention_bias") or (kind == "qwen2" and name != "o"):
            layer[f"self_attn.{name}_proj.bias"] = shape[:1]
        if kind == "qwen3" and name in "qk":
            layer[f"self_attn.{name}_norm.weight"] = (head,)
    if experts := config.get("num_local_experts"):
        layer["block_sparse_moe.router.layer.weight"] = (experts, dim)
        layer["block_sparse_moe.input_linear.weight"] = (experts, 2 * hidden, dim)
        layer["block_sparse_moe.output_linear.weight"] = (experts, dim, hidden)
    else:
        layer["mlp.gate_proj.weight"] = layer["mlp.up_proj.weight"] = (hidden, dim)
        layer["mlp.down_proj.weight"] = (dim, hidden)

    shapes = {"model.embed_tokens.weight": (config["vocab_size"], dim), "model.norm.weight": (dim,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], dim)
    layers = range(config["num_hidden_layers"])
    return shapes | {f"model.layers.{i}.{n}": shape for i in layers for n, shape in layer.items()}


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
