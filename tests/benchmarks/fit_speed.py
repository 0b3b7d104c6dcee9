"""The CPU time of a memory answer and of a search, and the shortcut against a trace of every layer.

python tests/benchmarks/fit_speed.py PYTHON_WITH_TORCH

The targets are 10 seconds for an answer and 20 for a search, with imports and cold caches. The
shortcut must be within 2%. The models' shapes are model-written.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

from gpuready.catalog.cards import find_card
from gpuready.facts import Facts, Options
from gpuready.plan.jobs import traced_step
from gpuready.plan.peak import estimate
from gpuready.project import Project
from gpuready.workers import client
from gpuready.workers.messages.memory import MEMORY_TRACE

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
COMMON = {"vocab_size": 128256, "num_key_value_heads": 8, "tie_word_embeddings": False}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MODELS = {
    "Llama 8B": ("llama", (4096, 14336, 32, 32), {}),
    "Llama 405B": ("llama", (16384, 53248, 126, 128), {}),
    "Qwen3 30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32), EXPERTS),
    "Gemma 3 12B": ("gemma3_text", (3840, 15360, 48, 16), {"vocab_size": 262208}),
}
RUN = {
    "model_name_or_path": "model", "use_peft": True, "lora_target_modules": "all-linear",
    "lora_dropout": 0, "dtype": "bfloat16", "max_length": 2048, "per_device_train_batch_size": 4,
    "dataset_name": "./none",
}  # fmt: skip
ANSWER, SEARCH, TOLERANCE = 10, 20, 0.02


def cpu_seconds(python, *arguments):
    before = os.times()
    with tempfile.TemporaryDirectory() as cache:
        flags = ("--python", python, "--prices", "none", "--json")
        done = subprocess.run(
            [sys.executable, "-m", "gpuready", *arguments, *flags],
            env=os.environ | {"XDG_CACHE_HOME": cache},
            capture_output=True,
        )
    after = os.times()
    assert "options" in json.loads(done.stdout), done.stdout
    return sum(after[2:4]) - sum(before[2:4])


def shortcut_error(python):
    options = Options(python=python, device="cpu", for_gpu=find_card("H100"))
    facts = Facts(Project.find("run.yaml"), options)
    step = traced_step(facts.plan, facts.model, 2048)
    steps = [step, step | {"every_layer": True}]
    answers = client.call(python, MEMORY_TRACE, {"steps": steps}, timeout=None).answers
    peaks = (estimate(facts.plan, 2048, facts.model.config, step, a["trace"]) for a in answers)
    few, every = (sum(peak.tensors.values()) - peak.tensors["weights"] for peak in peaks)
    return few / every - 1


def main(python):
    python, rows = os.path.abspath(python), []
    for name, (kind, sizes, more) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            Path("model").mkdir()
            config = COMMON | dict(zip(SIZES, sizes, strict=True), model_type=kind) | more
            Path("model/config.json").write_text(json.dumps(config))
            Path("run.yaml").write_text(json.dumps(RUN))
            flags = ("--config", "run.yaml", "--for-gpu", "H100", "--only", "run.memory")
            answer = cpu_seconds(python, "preflight", *flags)
            rows.append([name, answer, cpu_seconds(python, "fit", "model"), shortcut_error(python)])
    headers = ["Model", "Answer, s", "Search, s", "Shortcut's error"]
    print(tabulate(rows, headers, "github", floatfmt=("", ".1f", ".1f", "+.1%")))
    return any(a > ANSWER or s > SEARCH or abs(error) > TOLERANCE for _, a, s, error in rows)


if __name__ == "__main__":
    sys.exit(int(main(*sys.argv[1:])))
