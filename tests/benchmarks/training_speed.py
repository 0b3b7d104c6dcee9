"""`train` against trl's defaults: the same LoRA, rows and steps, as whole processes.

    python tests/benchmarks/training_speed.py ALPACA_JSON [ROUNDS]

Uses the interpreter from `invoke setup`. Our time includes the preflight that `train` begins with,
whose rehearsal and trace are remembered from a `preflight` before it.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL, ROWS, BATCH, RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 4, 2e-4
TARGET = 1.5
RECIPE = {
    "model": {"base_model": MODEL, "max_seq_length": 1024},
    "data": {"dataset_path": "train.jsonl"},
    "training": {
        "per_device_train_batch_size": BATCH,
        "learning_rate": RATE,
        "lr_scheduler_type": "linear",
        "logging_steps": 1,
    },
}


def with_trl(folder):
    import datasets
    import peft
    import trl

    chats = [json.loads(line)["messages"] for line in Path("train.jsonl").read_text().splitlines()]
    rows = [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]
    settings = RECIPE["training"] | {"use_cpu": True, "bf16": False, "report_to": "none"}
    lora = peft.LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
    dataset, arguments = datasets.Dataset.from_list(rows), trl.SFTConfig("trl", **settings)
    trainer = trl.SFTTrainer(folder, arguments, train_dataset=dataset, peft_config=lora)
    trainer.train()
    trainer.save_model()
    history = trainer.state.log_history
    print(json.dumps({"losses": [[e["step"], e["loss"]] for e in history if "loss" in e]}))


def measure(command, folder):
    """Seconds, the largest process's MiB, and the mean loss of the last epoch."""
    start, quiet = time.monotonic(), os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        child = subprocess.Popen(command, cwd=folder, stdout=out, stderr=err, env=quiet)
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit((folder / "err").read_text())
    text = (folder / "out").read_text()
    result = json.loads(text if text.startswith("{\n") else text.splitlines()[-1])
    loss = statistics.mean(loss for _, loss in result["losses"][-ROWS // BATCH :])
    figures = (
        time.monotonic() - start,
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss / 1024,
        loss,
    )
    print(figures, file=sys.stderr)
    return figures


def main(source, rounds="1"):
    from gpuready.machine.target import choose_target
    from gpuready.model.files import open_model
    from gpuready.project import Project

    project = Project.find()
    python = choose_target(project, os.environ.get("GPUREADY_TEST_PYTHON")).python
    (model := open_model(project, MODEL)).download()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with (folder / "train.jsonl").open("w") as file:
            for row in json.loads(Path(source).read_bytes())[:ROWS]:
                prompt = f"{row['instruction']}\n\n{row['input']}".strip()
                turns = (
                    {"role": "user", "content": prompt},
                    {"role": "assistant", "content": row["output"]},
                )
                print(json.dumps({"messages": turns}), file=file)
        (folder / "recipe.yaml").write_text(json.dumps(RECIPE))
        flags = ["--config", "recipe.yaml", "--device", "cpu", "--python", python, "--json"]
        ours = [sys.executable, "-m", "gpuready"]
        report = subprocess.run([*ours, "preflight", *flags], cwd=folder, stdout=subprocess.PIPE)
        predicted = json.loads(report.stdout)["memory"]["total"] / 2**20
        commands = {
            "gpuready": [*ours, "train", *flags],
            "trl": [python, Path(__file__).absolute(), "with-trl", model.folder],
        }
        runs = [{n: measure(c, folder) for n, c in commands.items()} for _ in range(int(rounds))]
    figures = {
        n: [statistics.median(run[n][i] for run in runs) for i in range(4)] for n in commands
    }
    print("| | Wall | CPU | Peak memory | Last epoch's loss |\n|---|---|---|---|---|")
    for name, (wall, cpu, memory, loss) in figures.items():
        print(f"| {name} | {wall:.0f} s | {cpu:.0f} s | {memory:,.0f} MiB | {loss:.3f} |")
    ratio = figures["trl"][0] / figures["gpuready"][0]
    print(f"{ratio:.2f} times as fast. The preflight predicted {predicted:,.0f} MiB.")
    return int(ratio < TARGET)


if __name__ == "__main__":
    sys.exit(with_trl(sys.argv[2]) if sys.argv[1] == "with-trl" else main(*sys.argv[1:]))
