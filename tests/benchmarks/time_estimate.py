"""The preflight's estimated time of a step against real training runs on the CPU.

    python tests/benchmarks/time_estimate.py PYTHON_WITH_TORCH [RUN_NUMBER...]

Each run is one epoch over rows of uneven lengths, and its median step is what is measured.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDE = {"vocab_size": 49152, "hidden_size": 1024, "intermediate_size": 3584,
        "num_hidden_layers": 6, "num_attention_heads": 16, "num_key_value_heads": 4}  # fmt: skip
COLUMNS = ("Model", "Batch", "Accumulated", "Words a row", "Checkpointing", "4-bit", "Estimated",
           "Measured", "Error")  # fmt: skip
RUNS = [
    (SMOL, 4, 1, 50, False, False),
    (SMOL, 1, 1, 300, True, False),
    (SMOL, 1, 2, 50, True, True),
    ("mistral", 2, 1, 150, False, False),
]
STEPS, TOLERANCE = 6, 0.3


def generate(folder):
    import transformers

    config = transformers.MistralConfig(**WIDE)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)


def write_rows(path, count, words):
    chance = random.Random(0)

    def text(share):
        length = round(words * share * chance.uniform(0.6, 1.4))
        return " ".join(chance.choices(["red", "oak", "north", "iron", "seven", "rain"], k=length))

    chats = (
        [{"role": "user", "content": text(0.3)}, {"role": "assistant", "content": text(0.7)}]
        for _ in range(count)
    )
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def compare(folder, python, model, batch, accumulated, words, checkpointing, four_bit):
    from gpuready.checks import duration
    from gpuready.facts import Facts, Options
    from gpuready.project import Project
    from gpuready.training.train import train
    from gpuready.workflow.start import judged_run

    write_rows(folder / "train.jsonl", STEPS * batch * accumulated, words)
    training = {
        "num_train_epochs": 1,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": accumulated,
        "gradient_checkpointing": checkpointing,
    }
    recipe = {
        "model": {"base_model": model},
        "quantization": {"load_in_4bit": four_bit},
        "training": training,
        "data": {"dataset_path": "train.jsonl"},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    facts = Facts(Project.find(folder / "recipe.yaml"), Options(python=python, device="cpu"))
    finding = duration.estimate.judge(facts)
    estimate = finding.figures.get("estimate") or sys.exit(finding.detail)
    return estimate["step_seconds"], train(judged_run(facts)).summary["step_seconds"]


def main(python, *numbers):
    from tabulate import tabulate

    python, rows, errors = str(Path(python).absolute()), [], []
    with tempfile.TemporaryDirectory() as scratch:
        for run in [RUNS[int(number) - 1] for number in numbers] or RUNS:
            if run[0] != SMOL:
                subprocess.run([python, __file__, "generate", Path(scratch, run[0])], check=True)
            estimated, measured = compare(Path(scratch), python, *run)
            errors.append(estimated / measured - 1)
            cells = [("no", "yes")[cell] if isinstance(cell, bool) else cell for cell in run[1:]]
            times = [f"{estimated:.2f} s", f"{measured:.2f} s", f"{errors[-1]:+.0%}"]
            rows.append([run[0].rpartition("/")[2], *cells, *times])
            print(rows[-1], file=sys.stderr)
    print(tabulate(rows, COLUMNS, "github"))
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(generate(sys.argv[2]) if sys.argv[1] == "generate" else main(*sys.argv[1:]))
