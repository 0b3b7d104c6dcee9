"""The preflight's full data check against `datasets` with `apply_chat_template`.

    python tests/benchmarks/data_check.py [--rounds N]

Both run as whole processes on the same 100,000 generated chats, in turn and with cold caches:
with SmolLM2's tokenizer, and with one of the SentencePiece kind that is trained on those chats. The
check then runs on a million, to show how it grows. The baseline uses the interpreter from `setup`.
"""

import argparse
import concurrent.futures
import itertools
import json
import multiprocessing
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

sys.path.insert(0, str(Path(__file__).parents[1]))
from standins import sentencepiece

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


def write_sentencepiece_model(source, folder, chats):
    """The same model, with 32,000 tokens and the pipeline of Mistral's tokenizer."""
    folder.mkdir()
    (folder / "model.safetensors").symlink_to(source / "model.safetensors")
    with chats.open() as file:
        rows = map(json.loads, itertools.islice(file, 10_000))
        texts = [message["content"] for row in rows for message in row["messages"]]
    tokenizer = sentencepiece.train(texts, 32_000, ["<|im_start|>", "<|im_end|>"], "mistral")
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((source / "config.json").read_bytes())
    config["eos_token_id"] = tokenizer.token_to_id("<|im_end|>")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": Tokenizer(source).template.source,
    }
    for name, content in (("config.json", config), ("tokenizer_config.json", settings)):
        (folder / name).write_text(json.dumps(content))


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


def check_command(folder, model):
    recipe = {"model": {"base_model": str(model)}, "data": {"dataset_path": "train.jsonl"}}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return [sys.executable, "-m", "gpuready", "preflight", "--quick", "--device", "cpu",
            "--only", "data", "--config", "recipe.yaml"]  # fmt: skip


def race(name, folder, model, python, rounds):
    """How many times less CPU time the check takes, its CPU seconds, and its peak megabytes."""
    ours, theirs = check_command(folder, model), [python, "-c", BASELINE, model]
    pairs = [(run(ours, folder), run(theirs, folder)) for _ in range(rounds)]
    wall, cpu, memory = show(f"gpuready, {name}", [pair[0] for pair in pairs])
    their_wall, their_cpu, _ = show(f"datasets, {name}", [pair[1] for pair in pairs])
    print(
        f"Faster by {their_cpu / cpu:.1f} times in CPU time, {their_wall / wall:.1f} in wall time"
    )
    return their_cpu / cpu, cpu, memory


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--large", type=int, default=1_000_000, help="rows in the last run")
    parser.add_argument("--python", help="the interpreter that has datasets")
    arguments = parser.parse_args()
    project = Project.find()
    model = open_model(project, MODEL)
    model.download()
    racing = (arguments.python or choose_target(project).python, arguments.rounds)
    with tempfile.TemporaryDirectory() as scratch:
        folder, tokenizer = Path(scratch), Tokenizer(model.folder)
        write_chats(chats := folder / "train.jsonl", 100_000, tokenizer)
        gain, cpu, memory = race("byte-level", folder, model.folder, *racing)
        # In a process of its own, since a child's peak memory starts from its parent's.
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            pool.submit(write_sentencepiece_model, model.folder, folder / "other", chats).result()
        other_gain, _, other_memory = race("SentencePiece", folder, folder / "other", *racing)
        write_chats(chats, arguments.large, tokenizer)
        large = run(check_command(folder, model.folder), folder)
        _, big_cpu, big_memory = show(f"gpuready, {arguments.large:,} chats", [large])
    print(f"{arguments.large / 100_000:g} times the rows take {big_cpu / cpu:.1f} times as long")
    too_large = max(memory, other_memory) >= 250 or big_memory >= 500
    return int(gain < 4 or other_gain < 1 or too_large)


if __name__ == "__main__":
    sys.exit(main())
