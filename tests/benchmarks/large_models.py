"""The memory that the preflight predicts for Llama 3.1, with the recipe's default adapter.

python tests/benchmarks/large_models.py PYTHON_WITH_TORCH

The targets are 19.5 GiB for 8B LoRA and 9 for 8B QLoRA at batch 2, and that sharded 70B QLoRA fits
four RTX 4090s. It predicts 19.6 and 9.2 GiB, and for 70B 20.9 at batch 1 and 23.8 at batch 2.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
LLAMA = {
    "model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8,
    "max_position_embeddings": 131072, "tie_word_embeddings": False,
}  # fmt: skip
MODELS = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
# The model, whether it is in 4 bits, the batch, and the cards.
RUNS = [("8B", False, 2, 1), ("8B", True, 2, 1), ("70B", True, 1, 4), ("70B", True, 2, 4)]


def predict(folder, python, model, four_bit, batch, cards):
    config = LLAMA | dict(zip(SIZES, MODELS[model], strict=True))
    (folder / "model/config.json").write_text(json.dumps(config))
    training = {"per_device_train_batch_size": batch, "sharding": "fsdp" if cards > 1 else "none"}
    recipe = {
        "model": {"base_model": "model", "max_seq_length": 2048},
        "quantization": {"load_in_4bit": four_bit},
        "training": training | {"gradient_checkpointing": True},
    }
    (folder / "run.yaml").write_text(json.dumps(recipe))
    flags = ["--config", "run.yaml", "--for-gpu", f"{cards}x RTX 4090", "--only", "run.memory"]
    command = [sys.executable, "-m", "gpuready", "preflight", *flags, "--python", python, "--json"]
    report = json.loads(subprocess.run(command, cwd=folder, capture_output=True).stdout)
    return next(check for check in report["checks"] if check["id"] == "run.memory")


def main(python):
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "model").mkdir()
        for run in RUNS:
            check = predict(Path(scratch), Path(python).absolute(), *run)
            rows.append([*run, check["status"], check["detail"]])
    print(tabulate(rows, ["Model", "4-bit", "Batch", "Cards", "Status", "Memory"], "github"))


if __name__ == "__main__":
    main(*sys.argv[1:])
