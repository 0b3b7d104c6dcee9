"""A model's layers as LoRA sees them, from the shapes of its weights."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

Shapes = Mapping[str, tuple[int, ...]]
Targets = str | tuple[str, ...]

ALL_LINEAR = "all-linear"
_PREFIXES = ("model.", "transformer.")
_EMBEDDINGS = ("embed_tokens", "wte", "word_embeddings", "embed_in", "tok_embeddings")


def embedding_shape(shapes: Shapes) -> tuple[int, ...] | None:
    suffixes = tuple(f"{name}.weight" for name in _EMBEDDINGS)
    return next((shape for name, shape in shapes.items() if name.endswith(suffixes)), None)


def is_vocabulary_layer(name: str) -> bool:
    """The embedding or the output layer, which have a row for each token."""
    return name.removesuffix(".weight").endswith((*_EMBEDDINGS, "lm_head"))


def is_quantized_on_loading(name: str, shape: tuple[int, ...]) -> bool:
    """bitsandbytes takes the linear layers, and leaves the embedding and the output layer."""
    return len(shape) > 1 and not is_vocabulary_layer(name)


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
    prefixes = _prefixes(layers)
    return [name for name in layers if any(re.fullmatch(target, p + name) for p in prefixes)]


def targeted(targets: Targets, shapes: Shapes) -> dict[str, list[str]]:
    """The layers that each target matches."""
    layers = adaptable(shapes)
    is_pattern = isinstance(targets, str)
    names = [targets] if isinstance(targets, str) else targets
    return {target: matches(target, layers, is_pattern=is_pattern) for target in names}


def saved_whole(name: str, shapes: Shapes) -> list[str]:
    """The tensors of the modules, of any kind, that one of `modules_to_save` names."""
    tensors = dict.fromkeys([*shapes, *(["lm_head.weight"] if embedding_shape(shapes) else [])])
    prefixes = _prefixes(shapes)
    return [t for t in tensors if any(f".{name}." in f".{prefix}{t}" for prefix in prefixes)]


def _prefixes(names: Iterable[str]) -> tuple[str, ...]:
    """Some checkpoints leave out the prefix that the loaded model has."""
    return ("",) if any(name.startswith(_PREFIXES) for name in names) else ("", *_PREFIXES)


def adapter_parameters(targets: Targets, rank: int, shapes: Shapes) -> int:
    layers = adaptable(shapes)
    names = {name for found in targeted(targets, shapes).values() for name in found}
    return sum(rank * sum(layers[name]) for name in names)
