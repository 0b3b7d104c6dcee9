"""The parts that model families are made of, each as the GGUF settings that a config gives it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import gguf

from gpuready.engine.config import Config
from gpuready.engine.errors import Unsupported
from gpuready.model.errors import Damaged

# By GGUF key, without the architecture's prefix. GGUF keeps a list as a tensor of that name.
Settings = dict[str, bool | int | float | str | list[float]]
Feature = Callable[[Config], Settings]

_LARGEST_HEAD, _LARGEST_LATENT = 256, 512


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
    if not 0 < config.rotary_dim <= config.head_dim or config.rotary_dim % 2:
        raise Unsupported(f"RoPE on {config.rotary_dim} of a head's {config.head_dim} dimensions")
    return {
        "attention.head_count_kv": config.whole("num_key_value_heads", config.heads),
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "rope.dimension_count": config.rotary_dim,
    }


def latent_attention(config: Config) -> Settings:
    """GGUF describes it as one key head, which is RoPE's part and the latent."""
    rank, rotary = config.whole("kv_lora_rank"), config.whole("qk_rope_head_dim")
    if rank > _LARGEST_LATENT or rotary > _LARGEST_HEAD or rotary % 2:
        raise Unsupported(f"kv_lora_rank = {rank} with qk_rope_head_dim = {rotary}")
    config.require("attention_bias", False)
    config.require("rope_interleave", True)
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": rank + rotary,
        "attention.value_length": rank,
        "attention.key_length_mla": config.whole("qk_nope_head_dim") + rotary,
        "attention.value_length_mla": config.whole("v_head_dim"),
        "attention.kv_lora_rank": rank,
        "attention.q_lora_rank": config.count("q_lora_rank"),
        "rope.dimension_count": rotary,
    }


def sparse_attention_indexer(config: Config) -> Settings:
    return {
        "attention.indexer.head_count": config.whole("index_n_heads", 32),
        "attention.indexer.key_length": config.whole("index_head_dim", 128),
        "attention.indexer.top_k": config.whole("index_topk", 2048),
    }


def sliding_window(config: Config) -> Settings:
    if not config.get("sliding_window"):
        return {}
    return {"attention.sliding_window": config.whole("sliding_window")}


def gemma_attention(config: Config) -> Settings:
    """Every nth layer sees everything. The others have a window, and a RoPE of their own."""
    period = config.whole("sliding_window_pattern", 6)
    if kinds := config.sequence("layer_types"):
        period = _period("layer_types", [kind == "full_attention" for kind in kinds])
    if config.window_rope.get("rope_type", "default") != "default":
        raise Unsupported("RoPE scaling in layers with a sliding window")
    return {
        "attention.scale": config.number("query_pre_attn_scalar", 256) ** -0.5,
        "attention.sliding_window": config.whole("sliding_window", 4096),
        "attention.sliding_window_pattern": period,
        "rope.freq_base_swa": config.number("rope_local_base_freq", 10000),
    }


def layers_without_rope(config: Config) -> Settings:
    period = config.whole("no_rope_layer_interval", 4)
    if has_rope := config.sequence("no_rope_layers"):
        period = _period("no_rope_layers", [not flag for flag in has_rope])
    return {"no_rope_layer_interval": period}


def _period(key: str, marked: Sequence[bool]) -> int:
    """The n for which every nth layer is marked, and no other."""
    period = [*marked, True].index(True) + 1
    if any(mark != (number % period == 0) for number, mark in enumerate(marked, 1)):
        raise Unsupported(f"a {key} that does not repeat evenly")
    return period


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


def qwen_experts(config: Config) -> Settings:
    return {
        "expert_count": config.whole("num_local_experts", config.whole("num_experts", 128)),
        "expert_used_count": config.whole("num_experts_per_tok", 8),
        "expert_feed_forward_length": config.whole("moe_intermediate_size", 768),
        "expert_weights_norm": bool(config.get("norm_topk_prob")),
    }


def deepseek_experts(config: Config) -> Settings:
    """A sigmoid router with a selection bias and groups, beside experts that every token uses."""
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    kinds = config.sequence("mlp_layer_types")
    dense = [*kinds, "sparse"].index("sparse") if kinds else config.count("first_k_dense_replace")
    return {
        "leading_dense_block_count": dense,
        "expert_count": config.whole("n_routed_experts", 256),
        "expert_used_count": config.whole("num_experts_per_tok", 8),
        "expert_feed_forward_length": config.whole("moe_intermediate_size", 2048),
        "expert_shared_count": config.whole("n_shared_experts", 1),
        "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID.value,
        "expert_group_count": config.whole("n_group", 1),
        "expert_group_used_count": config.whole("topk_group", 1),
        "expert_weights_norm": bool(config.get("norm_topk_prob")),
        "expert_weights_scale": config.number("routed_scaling_factor", 2.5),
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


def linear_rope(config: Config) -> Settings:
    return {"rope.scaling.type": "linear", "rope.scaling.factor": config.number("factor")}


def long_rope(config: Config) -> Settings:
    trained = config.whole("original_max_position_embeddings", 4096)
    factor = config.number("factor", config.whole("max_position_embeddings") / trained)
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(trained, 2)))
    settings: Settings = {
        "rope.scaling.original_context_length": trained,
        "rope.scaling.attn_factor": config.number("attention_factor", usual),
    }
    for length in ("long", "short"):
        factors = config.sequence(f"{length}_factor")
        if len(factors) != config.rotary_dim // 2 or not {*map(type, factors)} <= {int, float}:
            raise Damaged(f"config.json needs {config.rotary_dim // 2} numbers in {length}_factor")
        settings[f"rope_factors_{length}"] = list(factors)
    return settings


def deepseek_yarn(config: Config) -> Settings:
    config.require("truncate", True)
    factor = config.number("factor")
    own, overall = (
        config.number(key) if config.get(key) else 0 for key in ("mscale", "mscale_all_dim")
    )

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    usual = sharpening(own) / sharpening(overall) if own and overall else sharpening(1)
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": config.whole(
            "original_max_position_embeddings", config.whole("max_position_embeddings")
        ),
        "rope.scaling.yarn_beta_fast": config.number("beta_fast", 32),
        "rope.scaling.yarn_beta_slow": config.number("beta_slow", 1),
        "rope.scaling.yarn_log_multiplier": 0.1 * overall,
        # GGUF's is on top of what an mscale of 1 gives.
        "rope.scaling.attn_factor": config.number("attention_factor", usual)
        / (sharpening(1) / sharpening(overall)),
    }
