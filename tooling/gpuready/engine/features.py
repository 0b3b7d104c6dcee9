"""The parts that model families are made of, each as the GGUF settings that a config gives it."""

from __future__ import annotations

import math
from collections.abc import Callable

from gpuready.engine.config import Config
from gpuready.engine.errors import Unsupported

# By GGUF key, without the architecture's prefix. GGUF keeps a list as a tensor of that name.
Settings = dict[str, bool | int | float | str | list[float]]
Feature = Callable[[Config], Settings]

_LARGEST_HEAD = 256


def transformer(config: Config) -> Settings:
    return {
        "block_count": config.whole("num_hidden_layers"),
        "context_length": config.whole("max_position_embeddings"),
        "embedding_length": config.whole("hidden_size"),
        "feed_forward_length": config.whole("intermediate_size"),
        "vocab_size": config.whole("vocab_size"),
        "attention.head_count": config.heads,
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
        "rope.freq_base": config.number("rope_theta", 10000),
    }


def grouped_query_attention(config: Config) -> Settings:
    if config.head_dim > _LARGEST_HEAD or config.head_dim % 2:
        raise Unsupported(f"attention heads of size {config.head_dim}")
    return {
        "attention.head_count_kv": config.whole("num_key_value_heads", config.heads),
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "rope.dimension_count": config.head_dim,
    }


def sliding_window(config: Config) -> Settings:
    if not config.get("sliding_window"):
        return {}
    return {"attention.sliding_window": config.whole("sliding_window")}


def granite_multipliers(config: Config) -> Settings:
    return {
        "attention.scale": config.number("attention_multiplier", 1),
        "embedding_scale": config.number("embedding_multiplier", 1),
        "residual_scale": config.number("residual_multiplier", 1),
        "logit_scale": config.number("logits_scaling", 1),
    }


def granite_experts(config: Config) -> Settings:
    return {
        "expert_count": config.whole("num_local_experts", 8),
        "expert_used_count": config.whole("num_experts_per_tok", 2),
    }


def llama3_rope(config: Config) -> Settings:
    """Slows the long waves by `factor`, keeps the short, and blends those between."""
    factor, low, high = map(config.number, ("factor", "low_freq_factor", "high_freq_factor"))
    trained = config.number("original_max_position_embeddings")
    base, divisors = config.number("rope_theta", 10000), []
    for i in range(0, config.head_dim, 2):
        turns = trained / (2 * math.pi * base ** (i / config.head_dim))
        kept = 0 if turns <= low else 1 if turns >= high else (turns - low) / (high - low)
        divisors.append(1 / ((1 - kept) / factor + kept))
    return {"rope_freqs": divisors}
