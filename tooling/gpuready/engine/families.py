"""One record for each model family that the engine runs. engine/src/config.c has its own half."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gguf import MODEL_ARCH, MODEL_TENSOR

from gpuready.engine import features
from gpuready.engine.features import Feature


@dataclass(frozen=True)
class Family:
    arch: MODEL_ARCH
    attention: Feature = features.grouped_query_attention
    extras: tuple[Feature, ...] = ()
    rope_scalings: Mapping[str, Feature] = field(default_factory=dict)  # by rope_type
    # What transformers assumes where config.json is silent, if that is unusual.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # GGUF's RoPE pairs neighbouring rows of q and k, where transformers pairs a head's halves.
    interleaved_heads: bool = False
    # A layer's tensors that `gguf` has no name for. One with two roles is cut in two.
    tensors: Mapping[str, tuple[MODEL_TENSOR, ...]] = field(default_factory=dict)
    routers: tuple[str, ...] = ()  # their parameters, as transformers names them within a layer
    norm_offset: float = 0  # which transformers adds to the stored weights of its norms
    unused_tokens: tuple[str, ...] = ()  # in its tokenizer, though past its vocabulary
    honours: tuple[str, ...] = ()  # settings that other families are refused for


_GATE_AND_UP = (MODEL_TENSOR.FFN_GATE_EXP, MODEL_TENSOR.FFN_UP_EXP)
_LLAMA3 = {"llama3": features.llama3_rope}
_FUSED_EXPERTS = {"mlp.experts.gate_up_proj": _GATE_AND_UP}
_DEEPSEEK = Family(
    MODEL_ARCH.DEEPSEEK2,
    attention=features.latent_attention,
    extras=(features.deepseek_experts,),
    rope_scalings={"yarn": features.deepseek_yarn},
    defaults={
        "q_lora_rank": 1536,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
        "norm_topk_prob": True,
    },
    tensors={
        **_FUSED_EXPERTS,
        "self_attn.kv_b_proj": (MODEL_TENSOR.ATTN_K_B, MODEL_TENSOR.ATTN_V_B),
    },
    routers=("mlp.gate.weight",),
    honours=("auto_map",),  # it was published with code that transformers has since taken in
)

# By model_type.
FAMILIES = {
    "llama": Family(MODEL_ARCH.LLAMA, rope_scalings=_LLAMA3, interleaved_heads=True),
    "mistral": Family(
        MODEL_ARCH.LLAMA,
        extras=(features.sliding_window,),
        rope_scalings=_LLAMA3,
        defaults={"sliding_window": 4096},
        interleaved_heads=True,
    ),
    "qwen2": Family(MODEL_ARCH.QWEN2),
    "qwen3": Family(MODEL_ARCH.QWEN3, defaults={"head_dim": 128}),
    "qwen3_moe": Family(
        MODEL_ARCH.QWEN3MOE,
        extras=(features.qwen_experts,),
        tensors={
            **_FUSED_EXPERTS,
            "mlp.gate_proj": (MODEL_TENSOR.FFN_GATE,),  # in any mlp_only_layers
            "mlp.up_proj": (MODEL_TENSOR.FFN_UP,),
            "mlp.down_proj": (MODEL_TENSOR.FFN_DOWN,),
        },
        routers=("mlp.gate.weight",),
    ),
    "smollm3": Family(
        MODEL_ARCH.SMOLLM3,
        extras=(features.layers_without_rope,),
        defaults={"rope_theta": 2e6, "tie_word_embeddings": True},
        interleaved_heads=True,
    ),
    "phi3": Family(
        MODEL_ARCH.PHI3,
        extras=(features.sliding_window,),
        rope_scalings={"longrope": features.long_rope, "su": features.long_rope},
        defaults={"rms_norm_eps": 1e-5},
        honours=("partial_rotary_factor", "auto_map"),
    ),
    "gemma3_text": Family(
        MODEL_ARCH.GEMMA3,
        extras=(features.gemma_attention,),
        rope_scalings={"linear": features.linear_rope},
        defaults={"head_dim": 256, "rope_theta": 1e6, "tie_word_embeddings": True},
        norm_offset=1,
        unused_tokens=("<image_soft_token>",),
        honours=("layer_types", "hidden_act"),  # it reads hidden_activation instead
    ),
    "granite": Family(
        MODEL_ARCH.GRANITE, extras=(features.granite_multipliers,), interleaved_heads=True
    ),
    "granitemoe": Family(
        MODEL_ARCH.GRANITE_MOE,
        extras=(features.granite_multipliers, features.granite_experts),
        interleaved_heads=True,
        tensors={
            "block_sparse_moe.input_linear": _GATE_AND_UP,
            "block_sparse_moe.experts.gate_up_proj": _GATE_AND_UP,
            "block_sparse_moe.experts.down_proj": (MODEL_TENSOR.FFN_DOWN_EXP,),
            "block_sparse_moe.router": (MODEL_TENSOR.FFN_GATE_INP,),
        },
        routers=("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"),
    ),
    "deepseek_v3": _DEEPSEEK,
    "glm_moe_dsa": replace(
        _DEEPSEEK,
        arch=MODEL_ARCH.GLM_DSA,
        extras=(features.deepseek_experts, features.sparse_attention_indexer),
        defaults={
            **_DEEPSEEK.defaults,
            "q_lora_rank": 2048,
            "n_group": 1,
            "topk_group": 1,
            "rms_norm_eps": 1e-5,
        },
    ),
}
