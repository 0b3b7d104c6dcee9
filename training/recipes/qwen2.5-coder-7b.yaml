# The same task at full size. The example corpus is too small for these thresholds on purpose:
# `python training/release_threshold.py --config THIS_FILE` shows how much is still to write.
version: 1

model:
  base_model: Qwen/Qwen2.5-Coder-7B-Instruct
  max_seq_length: 2048

quantization:
  load_in_4bit: true
  bnb_4bit_quant_type: nf4
  bnb_4bit_use_double_quant: true

lora:
  r: 16
  alpha: 32
  target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

training:
  output_dir: outputs/security-review-7b
  num_train_epochs: 3
  per_device_train_batch_size: 1
  gradient_accumulation_steps: 16
  learning_rate: 2e-4
  warmup_ratio: 0.03
  gradient_checkpointing: true
  optim: paged_adamw_8bit

data:
  sources: [training/corpus]
  dataset_path: data/processed/train.jsonl
  eval_path: data/processed/eval.jsonl

corpus:
  min_curated: 500
  min_per_category: 25
  min_eval: 100
  categories: [access-control, cryptography, deserialization, file-handling, injection, secrets]

safety:
  guard: training.guard:allows
  probes: training/probes.jsonl
