"""The tensors that transformers expects for a config, so that tiny models need no torch."""

from __future__ import annotations

from typing import Any

Shapes = dict[str, tuple[int, ...]]


def tensor_shapes(config: dict[str, Any]) -> Shapes:
    dim = config["hidden_size"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], dim), "model.norm.weight": (dim,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], dim)
    norms = ["input", "post_attention"]
    if config["model_type"] == "gemma3_text":
        norms += ["pre_feedforward", "post_feedforward"]
    attention = _latent_attention if "kv_lora_rank" in config else _attention
    for index in range(config["num_hidden_layers"]):
        layer: Shapes = {f"{name}_layernorm.weight": (dim,) for name in norms}
        layer |= _within("self_attn", attention(config)) | _feed_forward(config, index)
        shapes |= _within(f"model.layers.{index}", layer)
    return shapes


def _within(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def _attention(config: dict[str, Any]) -> Shapes:
    kind, dim = config["model_type"], config["hidden_size"]
    head = config.get("head_dim", dim // config["num_attention_heads"])
    q, kv = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    if kind == "phi3":
        return {"qkv_proj.weight": (q + 2 * kv, dim), "o_proj.weight": (dim, q)}
    shapes: Shapes = {}
    for name, shape in {"q": (q, dim), "k": (kv, dim), "v": (kv, dim), "o": (dim, q)}.items():
        shapes[f"{name}_proj.weight"] = shape
        if config.get("attention_bias") or (kind == "qwen2" and name != "o"):
            shapes[f"{name}_proj.bias"] = shape[:1]
        if kind in ("qwen3", "qwen3_moe", "gemma3_text") and name in "qk":
            shapes[f"{name}_norm.weight"] = (head,)
    return shapes


def _latent_attention(config: dict[str, Any]) -> Shapes:
    dim, heads = config["hidden_size"], config["num_attention_heads"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    rank, q_rank, value = config["kv_lora_rank"], config["q_lora_rank"], config["v_head_dim"]
    shapes: Shapes = {
        "kv_a_proj_with_mqa.weight": (rank + rotary, dim),
        "kv_a_layernorm.weight": (rank,),
        "kv_b_proj.weight": (heads * (plain + value), rank),
        "o_proj.weight": (dim, heads * value),
        f"{'q_b' if q_rank else 'q'}_proj.weight": (heads * (plain + rotary), q_rank or dim),
    }
    if q_rank:
        shapes |= {"q_a_proj.weight": (q_rank, dim), "q_a_layernorm.weight": (q_rank,)}
    if "index_topk" in config:
        count, width = config["index_n_heads"], config["index_head_dim"]
        shapes |= {
            "indexer.wq_b.weight": (count * width, q_rank),
            "indexer.wk.weight": (width, dim),
            "indexer.k_norm.weight": (width,),
            "indexer.k_norm.bias": (width,),
            "indexer.weights_proj.weight": (count, dim),
        }
    return shapes


def _feed_forward(config: dict[str, Any], index: int) -> Shapes:
    dim, hidden = config["hidden_size"], config["intermediate_size"]

    def mlp(module: str, width: int) -> Shapes:
        both = {f"{module}.{name}_proj.weight": (width, dim) for name in ("gate", "up")}
        return {**both, f"{module}.down_proj.weight": (dim, width)}

    if config["model_type"] == "phi3":
        return {"mlp.gate_up_proj.weight": (2 * hidden, dim), "mlp.down_proj.weight": (dim, hidden)}
    if config["model_type"] == "granitemoe":
        experts = config["num_local_experts"]
        return {
            "block_sparse_moe.router.layer.weight": (experts, dim),
            "block_sparse_moe.input_linear.weight": (experts, 2 * hidden, dim),
            "block_sparse_moe.output_linear.weight": (experts, dim, hidden),
        }
    experts = config.get("n_routed_experts") or config.get("num_experts")
    dense = config.get("mlp_only_layers") or range(config.get("first_k_dense_replace", 0))
    if not experts or index in dense:
        return mlp("mlp", hidden)
    width = config["moe_intermediate_size"]
    shapes: Shapes = {"mlp.gate.weight": (experts, dim)}
    for expert in range(experts):
        shapes |= mlp(f"mlp.experts.{expert}", width)
    if shared := config.get("n_shared_experts"):
        shapes["mlp.gate.e_score_correction_bias"] = (experts,)
        shapes |= mlp("mlp.shared_experts", shared * width)
    return shapes
