"""A model's architecture, as small as it can be while it still runs the same kernels."""

from __future__ import annotations

import contextlib
import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from gpuready.workers.protocol import Message
from gpuready.workers.training.model import read_config

_LAYERS, _LEAST_HEADS = 2, 2
# These sizes cost most of the time and choose no kernels. The width of a head does, and stays.
_AT_MOST = {
    "vocab_size": 1024,
    "vocab_size_per_layer_input": 1024,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
}
_QUANTIZED_BLOCK = 64  # a real model's width is whole blocks, which bitsandbytes' kernels assume


def save(job: Message, folder: Path) -> int:
    """Saved, so that it is loaded and quantized just as the real one will be.

    Returns the size of its vocabulary.
    """
    config = _shallow(read_config(job))
    trusted = job["recipe"]["model"]["trust_remote_code"]
    model = _narrow(config, trusted) or _build(config, trusted)
    model.save_pretrained(folder)
    return int(config.get_text_config().vocab_size)


def _build(config: Any, trusted: bool) -> Any:
    return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trusted)


def _shallow(config: Any) -> Any:
    text = config.get_text_config()
    layers = text.num_hidden_layers
    for name, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == layers > _LAYERS and "layer" in name:
            other_kind = next((kind for kind in value if kind != value[0]), value[0])
            setattr(text, name, [value[0], other_kind])
    for name, most in {**_AT_MOST, "num_hidden_layers": _LAYERS}.items():
        if isinstance(getattr(text, name, None), int):
            setattr(text, name, min(getattr(text, name), most))
    text.pad_token_id = text.bos_token_id = text.eos_token_id = 0
    if (vision := getattr(config, "vision_config", None)) and hasattr(vision, "num_hidden_layers"):
        vision.num_hidden_layers = 1  # text never reaches it
    return config


def _narrow(config: Any, trusted: bool) -> Any | None:
    """With fewer heads. None if it has few already, or if another size is tied to their number."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    with contextlib.suppress(Exception):
        heads = text.num_attention_heads
        share = text.hidden_size // heads
        fewer = next(n for n in range(_LEAST_HEADS, heads) if n * share % _QUANTIZED_BLOCK == 0)
        if shared := getattr(text, "num_key_value_heads", None):
            text.num_key_value_heads = fewer if shared == heads else 1
        text.num_attention_heads, text.hidden_size = fewer, fewer * share
        model = _build(config, trusted)
        with torch.no_grad():
            model(input_ids=torch.arange(8)[None])
        return model
    return None
