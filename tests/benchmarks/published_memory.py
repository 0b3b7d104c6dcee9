"""Predicted GPU memory against the figures that axolotl publishes beside its QLoRA examples.

python tests/benchmarks/published_memory.py PYTHON_WITH_TORCH
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from tabulate import tabulate

GIB = 2**30
SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads",
)  # fmt: skip
# The model's type and sizes, whether its embedding is tied, and the published GiB.
EXAMPLES = {
    "Hunyuan 0.5B": ("hunyuan_v1_dense", (120818, 1024, 3584, 24, 16, 8), True, 4.7e9 / GIB),
    "Plano 4B": ("qwen3", (151936, 2560, 9728, 36, 32, 8), True, 5.1),
    "AFM 4.5B": ("arcee", (128004, 2560, 18432, 36, 20, 4), False, 7.8),
    "Olmo 3 7B": ("olmo3", (100278, 4096, 11008, 32, 32, 32), False, 11.3),
    "MiMo 7B": ("qwen2", (151680, 4096, 11008, 36, 32, 8), False, 17.2),
    "Apertus 8B": ("apertus", (131072, 4096, 21504, 32, 32, 8), False, 8.7),
    "Ministral 8B": ("ministral", (131072, 4096, 12288, 36, 32, 8), False, 8.76),
}
# What those examples have in common. MiMo's alone does without Cut Cross Entropy.
SETTINGS = {
    "base_model": "model", "adapter": "qlora", "load_in_4bit": True, "lora_r": 32, "lora_alpha": 16,
    "lora_dropout": 0.05, "lora_target_linear": True, "sequence_len": 2048, "sample_packing": True,
    "micro_batch_size": 2, "gradient_accumulation_steps": 4, "optimizer": "adamw_bnb_8bit",
    "gradient_checkpointing": True, "learning_rate": 2e-4,
}  # fmt: skip
CUT_CROSS_ENTROPY = ["axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"]


def predict(name, python, folder):
    kind, sizes, tied, _ = EXAMPLES[name]
    config = dict(zip(SIZES, sizes, strict=True), model_type=kind, tie_word_embeddings=tied)
    (folder / "model/config.json").write_text(json.dumps(config | {"head_dim": 128}))
    plugins = {} if name.startswith("MiMo") else {"plugins": CUT_CROSS_ENTROPY}
    (folder / "run.yaml").write_text(yaml.safe_dump(SETTINGS | plugins))
    flags = ["--config", "run.yaml", "--for-gpu", "H100", "--only", "run.memory", "--json"]
    command = [sys.executable, "-m", "gpuready", "preflight", *flags, "--python", python]
    done = subprocess.run(command, cwd=folder, capture_output=True)
    report = json.loads(done.stdout)
    return report.get("memory") or sys.exit(report["summary"])


def main(python):
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "model").mkdir()
        for name, (*_, published) in EXAMPLES.items():
            memory = predict(name, Path(python).absolute(), Path(scratch))
            total, tensors = memory["total"] / GIB, (memory["total"] - memory["overhead"]) / GIB
            rows.append([name, published, tensors, total, f"{total / published - 1:+.0%}"])
            print(rows[-1], memory, file=sys.stderr)
    headers = ["Model", "Published", "Tensors", "With overhead", "Difference"]
    print(tabulate(rows, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main(*sys.argv[1:])
