"""Where llama.cpp, and so Ollama, would not run one of our GGUF files as transformers does."""

from __future__ import annotations

from gguf import MODEL_ARCH

from gpuready.engine.architectures import Architecture

_GEMMA_27B_LAYERS = 62


def ignored_setting(architecture: Architecture) -> str | None:
    """A setting for which it assumes the published models' value, if this model has another."""
    arch, config, settings = architecture.family.arch, architecture.config, architecture.settings
    if settings.get("no_rope_layer_interval", 4) != 4:
        return "no_rope_layers"
    if arch == MODEL_ARCH.QWEN3MOE and not settings["expert_weights_norm"]:
        return "norm_topk_prob"
    if config.rope_type == "yarn" and config.get("mscale") not in (None, 1):
        return "mscale"
    if arch == MODEL_ARCH.GEMMA3:
        is_27b = settings["block_count"] == _GEMMA_27B_LAYERS
        assumed = config.whole("hidden_size") // config.heads if is_27b else config.head_dim
        if config.number("query_pre_attn_scalar", 256) != assumed:
            return "query_pre_attn_scalar"
    return None


def exact_context(architecture: Architecture) -> int | None:
    """It ignores the sliding window of Mistral and Phi-3, and so is right only within that."""
    window = architecture.count("attention.sliding_window")
    is_ignored = architecture.family.arch in (MODEL_ARCH.LLAMA, MODEL_ARCH.PHI3)
    return window if is_ignored and 0 < window < architecture.count("context_length") else None
