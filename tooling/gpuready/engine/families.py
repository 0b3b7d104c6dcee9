"""One record for each model family that the engine runs. engine/src/config.c has its own half."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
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
    # A layer's tensors that `gguf` has no name for. Two roles are the halves of each expert's rows.
    tensors: Mapping[str, tuple[MODEL_TENSOR, ...]] = field(default_factory=dict)
    routers: tuple[str, ...] = ()  # their parameters, as transformers names them within a layer


_GATE_AND_UP = (MODEL_TENSOR.FFN_GATE_EXP, MODEL_TENSOR.FFN_UP_EXP)
_LLAMA3 = {"llama3": features.llama3_rope}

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
}
