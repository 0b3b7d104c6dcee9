"""A model's layers as LoRA sees them, from the shapes of its weights."""

from __future__ import annotations

import re
from collections.abc import Mapping

from gpuready.recipe.schema import Lora

Shapes = Mapping[str, tuple[int, ...]]

ALL_LINEAR = "all-linear"
_EMBEDDINGS = ("embed_tokens", "wte", "word_embeddings", "embed_in", "tok_embeddings")


def embedding_shape(shapes: Shapes) -> tuple[int, ...] | None:
    suffixes = tuple(f"{name}.weight" for name in _EMBEDDINGS)
    return next((shape for name, shape in shapes.items() if name.endswith(suffixes)), None)


def adaptable(shapes: Shapes) -> dict[str, tuple[int, ...]]:
    """Each linear or embedding layer, by the name of its module."""
    layers: dict[str, tuple[int, ...]] = {
        name.removesuffix(".weight"): shape
        for name, shape in shapes.items()
        if name.endswith(".weight") and len(shape) == 2
    }
    if embedding := embedding_shape(shapes):
        layers.setdefault("lm_head", embedding)  # when tied, it is in the model but not the file
    return layers


def matches(target: str, layers: Shapes, *, is_pattern: bool) -> list[str]:
    """As peft does it: a lone string is a regular expression, and a list holds name endings."""
    if target == ALL_LINEAR:
        return [name for name in layers if not name.endswith((*_EMBEDDINGS, "lm_head", "wpe"))]
    if not is_pattern:
        return [name for name in layers if name == target or name.endswith(f".{target}")]
    # Some checkpoints leave out the prefix that the loaded model has.
    prefixes = ("", "model.", "transformer.")
    return [name for name in layers if any(re.fullmatch(target, p + name) for p in prefixes)]


def targeted(lora: Lora, shapes: Shapes) -> dict[str, list[str]]:
    """The layers that each target matches."""
    targets, layers = lora.target_modules, adaptable(shapes)
    is_pattern = isinstance(targets, str)
    names = [targets] if isinstance(targets, str) else targets
    return {target: matches(target, layers, is_pattern=is_pattern) for target in names}


def adapter_parameters(lora: Lora, shapes: Shapes) -> int:
    layers = adaptable(shapes)
    names = {name for found in targeted(lora, shapes).values() for name in found}
    return sum(lora.r * sum(layers[name]) for name in names)
