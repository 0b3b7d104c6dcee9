"""The tiny models that together use every feature of the engine and every tensor type."""

from __future__ import annotations

from typing import Any, NamedTuple

from gguf import GGMLQuantizationType as Type

from gpuready.engine.tiny import DENSE, ROUTED, Packing

# Into a third batch of the prefill, past every window, and no multiple of any tile.
POSITIONS = 531


class TinyModel(NamedTuple):
    config: dict[str, Any]
    quants: tuple[str, ...] = ("f32",)
    packing: Packing | None = None  # for the types that we read but cannot write


_SMALL = DENSE | {
    "vocab_size": 133,
    "hidden_size": 64,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
}
_GRANITE = _SMALL | {key: value for key, value in ROUTED.items() if key not in DENSE}
_LATENT = _SMALL | {
    "head_dim": 8,
    "qk_rope_head_dim": 8,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
    "rms_norm_eps": 1e-3,  # far from that of the latents' norms
}

SUITE = {
    "llama": TinyModel(
        _SMALL
        | {
            "hidden_size": 36,
            "intermediate_size": 50,
            "head_dim": 10,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "attention_bias": True,
            "tie_word_embeddings": True,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
        ("f32", "bf16"),
    ),
    "mistral": TinyModel(_SMALL | {"model_type": "mistral", "sliding_window": 150, "head_dim": 48}),
    "qwen2": TinyModel(
        _SMALL | {"model_type": "qwen2", "num_attention_heads": 8, "head_dim": 8}, ("f32", "f16")
    ),
    "qwen3": TinyModel(_SMALL | {"model_type": "qwen3"}),
    "k-quants": TinyModel(
        _SMALL | {"model_type": "qwen3", "hidden_size": 256, "num_hidden_layers": 1},
        packing={
            "embed_tokens": Type.Q4_K,
            "q_proj": Type.Q4_K,
            "k_proj": Type.Q5_K,
            "v_proj": Type.Q6_K,
            "o_proj": Type.Q5_0,
            "gate_proj": Type.Q4_K,
            "up_proj": Type.Q4_K,
            "down_proj": Type.Q5_0,
            "lm_head": Type.Q6_K,
        },
    ),
    "qwen3_moe": TinyModel(
        _SMALL
        | {
            "model_type": "qwen3_moe",
            "num_experts": 5,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 40,
            "mlp_only_layers": [1],
        }
    ),
    "smollm3": TinyModel(
        _SMALL
        | {"model_type": "smollm3", "hidden_size": 32, "num_hidden_layers": 4, "pad_token_id": 0}
    ),
    "phi3": TinyModel(
        _SMALL
        | {
            "model_type": "phi3",
            "hidden_size": 32,
            "pad_token_id": 0,
            "sliding_window": 300,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 600,
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
                "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
            },
        }
    ),
    "gemma3_text": TinyModel(
        _SMALL
        | {
            "model_type": "gemma3_text",
            "num_hidden_layers": 3,
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 40,
            "sliding_window": 37,
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 300.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        }
    ),
    "granite": TinyModel(_GRANITE | {"model_type": "granite"}, ("f32", "q8_0")),
    "granitemoe": TinyModel(_GRANITE | {"model_type": "granitemoe", "intermediate_size": 32}),
    "deepseek_v3": TinyModel(
        _LATENT
        | {
            "model_type": "deepseek_v3",
            "num_key_value_heads": 2,
            "q_lora_rank": None,
            "kv_lora_rank": 20,
            "qk_nope_head_dim": 12,
            "v_head_dim": 14,
            "n_routed_experts": 12,
            "num_experts_per_tok": 3,
            "n_group": 4,
            "topk_group": 2,
            "n_shared_experts": 2,
            "norm_topk_prob": False,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 8.0,
                "original_max_position_embeddings": 256,
                "beta_fast": 4.0,
                "beta_slow": 0.25,
                "mscale": 0.8,
                "mscale_all_dim": 1.2,
            },
        }
    ),
    "glm_moe_dsa": TinyModel(
        _LATENT
        | {
            "model_type": "glm_moe_dsa",
            "num_key_value_heads": 2,
            "q_lora_rank": 96,
            "kv_lora_rank": 32,
            "qk_nope_head_dim": 24,
            "v_head_dim": 16,
            "n_routed_experts": 8,
            "num_experts_per_tok": 2,
            "n_shared_experts": 1,
            "index_topk": 600,
            "index_n_heads": 2,
            "index_head_dim": 16,
        },
        ("f32", "q4_0"),
    ),
}
