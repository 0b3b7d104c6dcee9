"""The preflight's full data check against `datasets` with `apply_chat_template`.

    python tests/benchmarks/data_check.py [--rounds N]

Both run as whole processes on the same 100,000 generated chats, in turn and with cold caches. The
check then runs on a million, to show how it grows. The baseline uses the interpreter from `setup`.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpuready.machine.target import choose_target
from gpuready.model.files import open_model
from gpuready.model.tokenizer import Tokenizer
from gpuready.project import Project

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASELINE = """
import sys, datasets, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
rows = datasets.load_dataset("json", data_files="train.jsonl", split="train", cache_dir="cache")
encode = lambda batch: tokenizer.apply_chat_template(batch["messages"], return_dict=True)
assert len(rows.map(encode, batched=True)) == len(rows)
"""


def write_chats(path, count, tokenizer):
    """Words by Zipf's law, with punctuation and fresh numbers, so that many pieces are new."""
    chance = random.Random(0)
    words = [w[1:] for w, _ in sorted(tokenizer.backend.get_vocab().items(), key=lambda x: x[1])
             if w[0] == "Ġ" and w[1:].isalpha() and w[1:].isascii()]  # fmt: skip
    pool = [word + mark for word in words for mark in ("", ",", ".", "?\n")]
    weights = list(
        itertools.accumulate(w / (n + 1) for n in range(len(words)) for w in (85, 7, 7, 1))
    )

    def text(least, most):
        picked = chance.choices(pool, cum_weights=weights, k=chance.randint(least, most))
        return f"{' '.join(picked)} {chance.randrange(10**9)}"

    with path.open("w") as file:
        for _ in range(count):
            turns = [
                {"role": role, "content": text(*size)}
                for _ in range(chance.choice((1, 1, 1, 2)))
                for role, size in (("user", (10, 50)), ("assistant", (30, 170)))
            ]
            file.write(json.dumps({"messages": turns}) + "\n")


def run(command, folder):
    """Wall seconds, CPU seconds and peak megabytes."""
    for cache in ("cache", ".gpuready/tokens"):
        shutil.rmtree(folder / cache, ignore_errors=True)
    start = time.perf_counter()
    with (folder / "log").open("w") as log:
        child = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit((folder / "log").read_text())
    return (
        time.perf_counter() - start,
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss * 1024 / 1e6,
    )


def show(name, runs):
    wall, cpu, memory = (statistics.median(column) for column in zip(*runs, strict=True))
    print(f"{name:32} {wall:6.1f} s  {cpu:6.1f} CPU s  {memory:5.0f} MB", flush=True)
    return wall, cpu, memory


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--large", type=int, default=1_000_000, help="rows in the second run")
    arguments = parser.parse_args()
    project = Project.find()
    model = open_model(project, MODEL)
    model.download()
    ours = [sys.executable, "-m", "gpuready", "preflight", "--quick", "--device", "cpu",
            "--only", "data", "--config", "recipe.yaml"]  # fmt: skip
    theirs = [choose_target(project).python, "-c", BASELINE, model.folder]
    with tempfile.TemporaryDirectory() as scratch:
        folder, tokenizer = Path(scratch), Tokenizer(model.folder)
        recipe = {
            "model": {"base_model": str(model.folder)},
            "data": {"dataset_path": "train.jsonl"},
        }
        (folder / "recipe.yaml").write_text(json.dumps(recipe))
        write_chats(folder / "train.jsonl", 100_000, tokenizer)
        pairs = [(run(ours, folder), run(theirs, folder)) for _ in range(arguments.rounds)]
        wall, cpu, memory = show("gpuready, 100,000 chats", [pair[0] for pair in pairs])
        their_wall, their_cpu, _ = show("datasets, 100,000 chats", [pair[1] for pair in pairs])
        write_chats(folder / "train.jsonl", arguments.large, tokenizer)
        _, big_cpu, big_memory = show(f"gpuready, {arguments.large:,} chats", [run(ours, folder)])
    print(
        f"Faster by {their_cpu / cpu:.1f} times in CPU time, {their_wall / wall:.1f} in wall time"
    )
    print(f"{arguments.large / 100_000:g} times the rows take {big_cpu / cpu:.1f} times as long")
    return int(their_cpu / cpu < 3 or memory >= 250 or big_memory >= 500)


if __name__ == "__main__":
    sys.exit(main())
