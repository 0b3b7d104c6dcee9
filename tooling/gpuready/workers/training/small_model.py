"""A model's architecture, as small as it can be while it still runs the same kernels."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

import torch

from gpuready.workers.messages.training import MOST_PARAMETERS, ModelJob
from gpuready.workers.training.model import build, read_config

_LEAST_LAYERS, _LEAST_HEADS = 2, 2
# These sizes cost most of the time and choose no kernels. The width of a head does, and stays.
_AT_MOST = {"intermediate_size": 256, "moe_intermediate_size": 128}
_VOCABULARY_AT_MOST = {"vocab_size": 1024, "vocab_size_per_layer_input": 1024}
_QUANTIZED_BLOCK = 64  # a real model's width is whole blocks, which bitsandbytes' kernels assume
_OTHER_TOWERS = ("vision_config", "audio_config")


def make_small_model(
    job: ModelJob,
    *,
    real: Any = None,
    whole_vocabulary: bool = False,
    every_layer: bool = False,
    window: int | None = None,
) -> Any | None:
    """The smallest copy that has every kind of weight and runs, with random weights.

    One size can be tied to another in ways that only the model's code knows, so a copy that fails
    says nothing about the real model. None if they all fail. `real` is its config, if that is read.
    """
    real = real or read_config(job)
    vars(real).pop("quantization_config", None)
    if window:  # so that short rows pass a sliding one
        _limit(real.get_text_config(), {"sliding_window": window})
    kinds = _kinds_of_weight(build(job, copy.deepcopy(real)))
    eager = "eager" if job["attention"] == "eager" else None
    for config in _candidates(real, whole_vocabulary, every_layer):
        with contextlib.suppress(Exception):
            empty = build(job, copy.deepcopy(config))
            if _kinds_of_weight(empty) >= kinds and empty.num_parameters() <= MOST_PARAMETERS:
                model = build(job, config, "cpu", dtype=torch.float32, attn_implementation=eager)
                with torch.no_grad():
                    ids = torch.arange(8)[None]
                    answer = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
                    model(input_ids=ids, **answer)
                return model
    return None


def without_numbers(name: str) -> str:
    """A pattern for a module's or a weight's name in any layer."""
    return r"\.".join(r"\d+" if part.isdecimal() else re.escape(part) for part in name.split("."))


def _kinds_of_weight(model: Any) -> set[str]:
    return {without_numbers(name) for name, _ in model.named_parameters()}


def _candidates(real: Any, whole_vocabulary: bool, every_layer: bool) -> Iterator[Any]:
    layers = getattr(real.get_text_config(), "num_hidden_layers", _LEAST_LAYERS)
    depths = (layers,) if every_layer else (_LEAST_LAYERS, 4, 8, layers)
    for depth in sorted({min(depth, layers) for depth in depths}):
        for narrow in (True, False):
            with contextlib.suppress(Exception):  # a config can refuse a value
                config = shallow(copy.deepcopy(real), depth)
                _limit(config.get_text_config(), _AT_MOST)
                if not whole_vocabulary:
                    shrink_vocabulary(config.get_text_config())
                yield _narrow(config) if narrow else config


def shallow(config: Any, depth: int) -> Any:
    text = config.get_text_config()
    layers = getattr(text, "num_hidden_layers", depth)
    for name, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == layers > depth and "layer" in name:
            # The last of them is of another kind than those before it, if there is one.
            first = value[: depth - 1]
            setattr(text, name, [*first, next((k for k in value if k not in first), value[depth])])
    _limit(text, {"num_hidden_layers": depth})
    for tower in filter(None, (getattr(config, name, None) for name in _OTHER_TOWERS)):
        for name in {"num_hidden_layers", "depth"} & vars(tower).keys():
            setattr(tower, name, 1)  # text never reaches it
    return config


def shrink_vocabulary(text: Any) -> None:
    _limit(text, _VOCABULARY_AT_MOST)
    text.pad_token_id = text.bos_token_id = text.eos_token_id = 0


def _limit(config: Any, limits: dict[str, int]) -> None:
    for name, most in limits.items():
        if isinstance(getattr(config, name, None), int):
            setattr(config, name, min(getattr(config, name), most))


def _narrow(config: Any) -> Any:
    """With fewer heads. Raises if it has few already."""
    text = config.get_text_config()
    heads = text.num_attention_heads
    width = text.hidden_size // heads
    fewer = min(n for n in range(_LEAST_HEADS, heads) if n * width % _QUANTIZED_BLOCK == 0)
    if key_heads := getattr(text, "num_key_value_heads", None):
        text.num_key_value_heads = fewer if key_heads == heads else 1
    text.num_attention_heads, text.hidden_size = fewer, fewer * width
    return config
