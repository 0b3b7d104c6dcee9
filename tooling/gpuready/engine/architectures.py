"""A transformers config and its tensor names, in GGUF's terms. All else is refused by name."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gpuready.base.errors import UserError
from gpuready.model.errors import Damaged

GGUF_NAMES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "granitemoe": "granitemoe",
}

# Settings that change the arithmetic, and the one value that the engine implements.
_FIXED = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "auto_map": None,
}

_LARGEST_HEAD = 256

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_GLOBAL_TENSORS = {
    EMBEDDINGS: "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    HEAD: "output.weight",
}
_LAYER_TENSORS = {
    "input_layernorm.weight": ["attn_norm.weight"],
    "post_attention_layernorm.weight": ["ffn_norm.weight"],
    **{
        f"self_attn.{ours}_proj.{kind}": [f"attn_{theirs}.{kind}"]
        for ours, theirs in {"q": "q", "k": "k", "v": "v", "o": "output"}.items()
        for kind in ("weight", "bias")
    },
    **{f"self_attn.{part}_norm.weight": [f"attn_{part}_norm.weight"] for part in "qk"},
    **{f"mlp.{part}_proj.weight": [f"ffn_{part}.weight"] for part in ("gate", "up", "down")},
    # Granite's, as published and then as transformers 5 holds them.
    "block_sparse_moe.router.layer.weight": ["ffn_gate_inp.weight"],
    "block_sparse_moe.input_linear.weight": ["ffn_gate_exps.weight", "ffn_up_exps.weight"],
    "block_sparse_moe.output_linear.weight": ["ffn_down_exps.weight"],
    "block_sparse_moe.router.weight": ["ffn_gate_inp.weight"],
    "block_sparse_moe.experts.gate_up_proj": ["ffn_gate_exps.weight", "ffn_up_exps.weight"],
    "block_sparse_moe.experts.down_proj": ["ffn_down_exps.weight"],
}


class Unsupported(UserError):
    """The model may be sound, but the engine would not run it correctly."""

    def __init__(self, what: str, fix: str = "run this model with transformers instead"):
        super().__init__(f"the engine does not support {what}", fix)


@dataclass(frozen=True)
class Part:
    """One GGUF tensor, and how it is cut from a tensor of the checkpoint."""

    name: str
    source: str
    half: Literal[0, 1] | None = None  # of each expert's rows, where gate and up are fused
    interleave_heads: bool = False  # GGUF's llama and granitemoe rotate neighbouring rows


class Architecture:
    def __init__(self, config: Mapping[str, Any]):
        self._config = config
        self.kind = str(config.get("model_type"))
        if self.kind not in GGUF_NAMES:
            raise Unsupported(f"the architecture {self.kind!r}, only {', '.join(GGUF_NAMES)}")
        self.name = GGUF_NAMES[self.kind]
        # transformers 5 gathers in rope_parameters what was rope_theta and rope_scaling.
        self._rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
        for key, expected in _FIXED.items():
            if (found := {**config, **self._rope}.get(key)) not in (None, expected):
                raise Unsupported(f"the setting {key} = {str(found)[:60]}")
        if "sliding_attention" in (config.get("layer_types") or ()):
            raise Unsupported("the setting layer_types = sliding_attention")
        self.heads = int(self._number("num_attention_heads"))
        usual = 128 if self.kind == "qwen3" else self._number("hidden_size") // self.heads
        self.head_dim = int(self._number("head_dim", usual))
        if self.head_dim > _LARGEST_HEAD or self.head_dim % 2:
            raise Unsupported(f"attention heads of size {self.head_dim}")
        self.tied = bool(config.get("tie_word_embeddings"))
        self.vocab = int(self._number("vocab_size"))
        self.rope_base = float(self._rope.get("rope_theta") or self._number("rope_theta", 10000))
        self.rope_divisors = self._rope_divisors()
        self.settings = self._settings()

    def _number(self, key: str, default: float | None = None) -> float:
        value = {**self._config, **self._rope}.get(key)
        value = default if value is None else value
        if not isinstance(value, int | float) or value <= 0:
            raise Damaged(f"config.json has {key} = {value!r}, where a positive number is needed")
        return value

    def _settings(self) -> dict[str, int | float]:
        """By GGUF key, without the architecture's prefix."""
        number = self._number
        settings = {
            "block_count": int(number("num_hidden_layers")),
            "context_length": int(number("max_position_embeddings")),
            "embedding_length": int(number("hidden_size")),
            "feed_forward_length": int(number("intermediate_size")),
            "vocab_size": self.vocab,
            "attention.head_count": self.heads,
            "attention.head_count_kv": int(number("num_key_value_heads", self.heads)),
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": float(number("rms_norm_eps", 1e-6)),
            "rope.dimension_count": self.head_dim,
            "rope.freq_base": self.rope_base,
        }
        if self.kind == "mistral" and self._config.get("sliding_window", 4096):
            settings["attention.sliding_window"] = int(number("sliding_window", 4096))
        if self.kind == "granitemoe":
            settings |= {
                "expert_count": int(number("num_local_experts", 8)),
                "expert_used_count": int(number("num_experts_per_tok", 2)),
                "attention.scale": float(number("attention_multiplier", 1)),
                "embedding_scale": float(number("embedding_multiplier", 1)),
                "residual_scale": float(number("residual_multiplier", 1)),
                "logit_scale": float(number("logits_scaling", 1)),
            }
        return settings

    def _rope_divisors(self) -> list[float] | None:
        """Llama 3 slows the long waves by `factor`, keeps the short, and blends those between."""
        kind = self._rope.get("rope_type") or self._rope.get("type") or "default"
        if kind == "default":
            return None
        if kind != "llama3" or self.name != "llama":
            raise Unsupported(f"the RoPE scaling {kind!r}")
        factor, low, high = map(self._number, ("factor", "low_freq_factor", "high_freq_factor"))
        trained = self._number("original_max_position_embeddings")
        divisors = []
        for i in range(0, self.head_dim, 2):
            turns = trained / (2 * math.pi * self.rope_base ** (i / self.head_dim))
            kept = 0 if turns <= low else 1 if turns >= high else (turns - low) / (high - low)
            divisors.append(1 / ((1 - kept) / factor + kept))
        return divisors

    def parts(self, names: Mapping[str, object]) -> Iterator[Part]:
        """The GGUF tensors for a checkpoint with these tensor names."""
        if not names:
            raise Unsupported("pickled weights", "save the model again, as safetensors")
        if not self.tied and HEAD not in names:
            raise Damaged(f"the weights lack {HEAD}, and tie_word_embeddings is not set")
        for source in names:
            if source.endswith(".rotary_emb.inv_freq") or (self.tied and source == HEAD):
                continue
            if source in _GLOBAL_TENSORS:
                yield Part(_GLOBAL_TENSORS[source], source)
                continue
            match = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", source)
            if not match or match[2] not in _LAYER_TENSORS:
                raise Unsupported(f"the tensor {source}")
            first, *second = (f"blk.{match[1]}.{name}" for name in _LAYER_TENSORS[match[2]])
            if second:
                yield from (Part(first, source, half=0), Part(second[0], source, half=1))
            else:
                rotated = match[2].startswith(("self_attn.q_proj", "self_attn.k_proj"))
                yield Part(first, source, interleave_heads=rotated and "qwen" not in self.name)
