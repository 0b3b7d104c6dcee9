# Each model is a transformers config, given as its changes to DENSE in engine/tiny.py.
# `quants` are the types that it is converted to (default: f32), and `packing` gives modules the
# types that we read but cannot write.

small: &small
  vocab_size: 133
  hidden_size: 64
  head_dim: 16
  num_attention_heads: 2
  num_key_value_heads: 1
  max_position_embeddings: 2048

granite: &granite
  <<: *small
  num_local_experts: 8
  num_experts_per_tok: 2
  attention_multiplier: 0.25
  embedding_multiplier: 6.0
  residual_multiplier: 0.7
  logits_scaling: 0.5

latent: &latent
  <<: *small
  head_dim: 8
  num_key_value_heads: 2
  qk_rope_head_dim: 8
  moe_intermediate_size: 32
  first_k_dense_replace: 1
  routed_scaling_factor: 1.7
  rms_norm_eps: 0.001  # far from that of the latents' norms

models:
  llama:
    <<: *small
    quants: [f32, bf16]
    hidden_size: 36
    intermediate_size: 50
    head_dim: 10
    num_attention_heads: 4
    num_key_value_heads: 2
    attention_bias: true
    tie_word_embeddings: true
    rope_scaling:
      rope_type: llama3
      factor: 8.0
      low_freq_factor: 1.0
      high_freq_factor: 4.0
      original_max_position_embeddings: 64
  mistral: {<<: *small, model_type: mistral, sliding_window: 150, head_dim: 48}
  qwen2: {<<: *small, model_type: qwen2, quants: [f32, f16], num_attention_heads: 8, head_dim: 8}
  qwen3: {<<: *small, model_type: qwen3}
  k-quants:
    <<: *small
    model_type: qwen3
    hidden_size: 256
    num_hidden_layers: 1
    packing:
      embed_tokens: Q4_K
      q_proj: Q4_K
      k_proj: Q5_K
      v_proj: Q6_K
      o_proj: Q5_0
      gate_proj: Q4_K
      up_proj: Q4_K
      down_proj: Q5_0
      lm_head: Q6_K
  qwen3_moe:
    <<: *small
    model_type: qwen3_moe
    num_experts: 5
    num_experts_per_tok: 2
    moe_intermediate_size: 40
    mlp_only_layers: [1]
  smollm3: {<<: *small, model_type: smollm3, hidden_size: 32, num_hidden_layers: 4, pad_token_id: 0}
  phi3:
    <<: *small
    model_type: phi3
    hidden_size: 32
    pad_token_id: 0
    sliding_window: 300
    partial_rotary_factor: 0.75
    original_max_position_embeddings: 600
    rope_scaling:
      type: longrope
      short_factor: [1.0, 1.1, 1.3, 1.6, 2.0, 2.5]
      long_factor: [1.0, 2.0, 4.0, 8.0, 16.0, 32.0]
  gemma3_text:
    <<: *small
    model_type: gemma3_text
    num_hidden_layers: 3
    tie_word_embeddings: true
    query_pre_attn_scalar: 40
    sliding_window: 37
    sliding_window_pattern: 2
    rope_local_base_freq: 300.0
    rope_scaling: {rope_type: linear, factor: 8.0}
  granite: {<<: *granite, model_type: granite, quants: [f32, q8_0]}
  granitemoe: {<<: *granite, model_type: granitemoe, intermediate_size: 32}
  deepseek_v3:
    <<: *latent
    model_type: deepseek_v3
    q_lora_rank: null
    kv_lora_rank: 20
    qk_nope_head_dim: 12
    v_head_dim: 14
    n_routed_experts: 12
    num_experts_per_tok: 3
    n_group: 4
    topk_group: 2
    n_shared_experts: 2
    norm_topk_prob: false
    rope_scaling:
      rope_type: yarn
      factor: 8.0
      original_max_position_embeddings: 256
      beta_fast: 4.0
      beta_slow: 0.25
      mscale: 0.8
      mscale_all_dim: 1.2
  glm_moe_dsa:
    <<: *latent
    model_type: glm_moe_dsa
    quants: [f32, q4_0]
    q_lora_rank: 96
    kv_lora_rank: 32
    qk_nope_head_dim: 24
    v_head_dim: 16
    n_routed_experts: 8
    num_experts_per_tok: 2
    n_shared_experts: 1
    index_topk: 600
    index_n_heads: 2
    index_head_dim: 16
