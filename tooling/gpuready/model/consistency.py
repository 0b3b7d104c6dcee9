"""Whether a model's weights are those that its config describes, as far as their headers show.

transformers fills in what is missing with random weights, and only logs it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from gpuready.model.errors import Damaged
from gpuready.model.layers import Shapes, embedding_shape


def is_bnb_4bit(config: dict[str, Any]) -> bool:
    saved = config.get("quantization_config") or {}
    by_bitsandbytes = saved.get("quant_method", "bitsandbytes") == "bitsandbytes"
    return by_bitsandbytes and bool(saved.get("load_in_4bit"))


def require_whole(config: dict[str, Any], shapes: Shapes, *, needs_head: bool = True) -> None:
    if not config.get("model_type"):
        raise Damaged("config.json names no model_type")
    if config.get("quantization_config") and not is_bnb_4bit(config):
        return  # packed tensors say little by their shapes
    _require_layers(config, shapes)
    if embedding := embedding_shape(shapes):
        _require_width(config, embedding)
        if needs_head:
            _require_head(config, shapes, embedding)


def _require_layers(config: dict[str, Any], shapes: Shapes) -> None:
    layers: dict[int, set[str]] = defaultdict(set)
    for name in shapes:
        if match := re.search(r"\.layers\.(\d+)\.", name):
            layers[int(match[1])].add(name.replace(match[0], ".layers.{}.", 1))
    stated = config.get("num_hidden_layers")
    if not layers or not isinstance(stated, int):
        return
    if stated > len(layers):
        raise Damaged(f"config.json describes {stated} layers, and the weights hold {len(layers)}")
    # Layers may differ by design, so only a lone one that lacks what all the others have counts.
    usual = max(layers.values(), key=len)
    odd = [number for number, names in layers.items() if names != usual]
    if len(odd) == 1 and odd[0] < stated and len(layers) > 2 and layers[odd[0]] < usual:
        raise Damaged(f"the weights have no {min(usual - layers[odd[0]]).format(odd[0])}")


def _require_width(config: dict[str, Any], embedding: tuple[int, ...]) -> None:
    width = config.get("hidden_size")
    if width and embedding[1] not in (width, config.get("word_embed_proj_dim")):
        raise Damaged(f"config.json has hidden_size {width}, and the weights {embedding[1]}")


def _require_head(config: dict[str, Any], shapes: Shapes, embedding: tuple[int, ...]) -> None:
    tied = [part.get("tie_word_embeddings") for part in (config, config.get("text_config") or {})]
    if False in tied and True not in tied and list(shapes.values()).count(embedding) == 1:
        raise Damaged(
            "the weights have no output layer, and config.json does not tie it to the embedding",
            "name a model that generates text, not one saved for embedding or classification",
        )
