# Teach a small model to review a code snippet and answer with a JSON security verdict.
# Paths are from the project's root. Only model.base_model is required.
version: 1

model:
  base_model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_seq_length: 256  # longer rows are cut; the preflight says how many

quantization:
  load_in_4bit: true  # QLoRA; false gives plain LoRA

lora:
  r: 16
  alpha: 32
  target_modules: all-linear

training:
  output_dir: outputs/security-review
  num_train_epochs: 3
  per_device_train_batch_size: 2
  learning_rate: 1e-3
  warmup_steps: 2
  logging_steps: 2
  save_steps: 20

data:
  sources: [training/corpus]  # `prepare` turns these into the two files below
  dataset_path: data/processed/train.jsonl
  eval_path: data/processed/eval.jsonl
  eval_split: 0.2

# Optional gates: the preflight fails unless the corpus is this large and the guard is sound.
corpus:
  min_curated: 120
  min_per_category: 20
  min_eval: 24
  categories: [access-control, cryptography, deserialization, file-handling, injection, secrets]

safety:
  guard: guard:allows
  probes: training/probes.jsonl

# What the regressions judge the engine on, and what `generate` runs.
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  quant: q8_0
