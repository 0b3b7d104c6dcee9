"""The preflight's predicted tensor memory against the peak of real training steps on the CPU.

    python tests/benchmarks/memory_prediction.py

Uses the interpreter from `invoke setup`. The peak is what PyTorch's allocator reports to its
profiler during two steps of the real trainer, on top of the loaded model. A sharded run has
two processes.
"""

import gc
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATED = {
    "qwen2": {"vocab_size": 64000, "hidden_size": 512, "intermediate_size": 2816,
              "num_hidden_layers": 6, "num_attention_heads": 8, "num_key_value_heads": 2},
    "mistral": {"vocab_size": 49152, "hidden_size": 1024, "intermediate_size": 3584,
                "num_hidden_layers": 4, "num_attention_heads": 16, "num_key_value_heads": 4},
}  # fmt: skip
COLUMNS = ("Model", "Precision", "Batch", "Length", "Checkpointing", "4-bit", "Sharded",
           "Predicted", "Measured", "Error")  # fmt: skip
RUNS = [
    (SMOL, "float32", 1, 256, True, False, True),
    ("qwen2", "float32", 1, 512, True, True, True),
    ("mistral", "float32", 1, 256, True, False, True),
    (SMOL, "float32", 1, 128, False, False, False),
    ("qwen2", "float32", 4, 256, False, False, False),
    ("mistral", "float32", 1, 128, True, True, False),
    ("mistral", "bfloat16", 2, 128, False, True, False),
    ("qwen2", "bfloat16", 1, 1024, True, True, False),
    ("mistral", "bfloat16", 2, 512, True, False, False),
]
TOLERANCE = 0.1


def in_target(launcher, *arguments):
    done = subprocess.run([*launcher, __file__, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def generate(kind, folder):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **GENERATED[kind])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def measure(job_file):
    sys.path.append(str(Path(__file__).parents[2] / "tooling"))
    import torch
    from torch.distributed.tensor import DTensor

    from gpuready.workers.training.trainer import make_arguments, make_trainer

    job = json.loads(Path(job_file).read_text())
    # peft's 4-bit layer asks only for CUDA's autocast, and without it copies each input.
    torch.set_autocast_enabled("cuda", job["model"]["precision"] != "float32")
    trainer = make_trainer(job, make_arguments(job, str(Path(job_file).with_name("output")), 2))
    gc.collect()
    tensors = [item for item in gc.get_objects() if torch.is_tensor(item)]
    storages = [item.untyped_storage() for item in tensors if not isinstance(item, DTensor)]
    live = peak = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    del tensors, storages
    with torch.profiler.profile(profile_memory=True) as profile:
        trainer.train()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    print(f"peak {peak}")


def compare(folder, python, model, precision, batch, length, checkpointing, four_bit, sharded):
    from gpuready.facts import Facts, Options
    from gpuready.plan.cluster import Cluster
    from gpuready.plan.jobs import traced_step
    from gpuready.plan.peak import estimate
    from gpuready.project import Project
    from gpuready.trainers.recipe.job import training_job
    from gpuready.workers import client
    from gpuready.workers.messages.memory import MEMORY_TRACE

    recipe = {
        "model": {"base_model": model, "max_seq_length": length},
        "quantization": {"load_in_4bit": four_bit},
        "training": {"per_device_train_batch_size": batch, "gradient_checkpointing": checkpointing},
        "data": {"dataset_path": "train.jsonl"},
    }
    recipe["training"] |= {"sharding": "fsdp"} if sharded else {}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    cluster = Cluster(nodes=1, processes=2) if sharded else None
    options = Options(python=python, device="cpu", cluster=cluster)
    facts = Facts(Project.find(folder / "recipe.yaml"), options)
    job = training_job(facts.trainer, facts.plan)
    job["model"]["precision"] = precision  # as a GPU's job would have
    if four_bit:
        job["model"]["quantization"]["compute_dtype"] = precision
    step = traced_step(facts.plan, facts.model, length) | {
        "model": job["model"],
        "weights": precision,
    }
    request = {"steps": [step]}
    trace = client.call(python, MEMORY_TRACE, request, timeout=None).result()["trace"]
    (folder / "job.json").write_text(json.dumps(job))
    launcher = cluster.launcher(python) if cluster else [python]
    peaks = re.findall(r"peak (\d+)", in_target(launcher, "measure", folder / "job.json"))
    plan = replace(facts.plan, evaluation=None)
    predicted = estimate(plan, length, facts.model.config, step, trace)
    return sum(predicted.tensors.values()), max(map(int, peaks))


def main():
    from gpuready.machine.target import choose_target
    from gpuready.model.files import open_model
    from gpuready.project import Project

    project = Project.find()
    python = str(choose_target(project, os.environ.get("GPUREADY_TEST_PYTHON")).python)
    (smol := open_model(project, SMOL)).download()
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    errors = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        turns = [
            {"role": "user", "content": "Count."},
            {"role": "assistant", "content": "one " * 1100},
        ]
        (folder / "train.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 8)
        for kind in GENERATED:
            in_target([python], "generate", kind, folder / kind)
            for name in ("tokenizer.json", "tokenizer_config.json"):
                (folder / kind / name).symlink_to(smol.folder / name)
        for model, *settings in RUNS:
            predicted, measured = compare(folder, python, model, *settings)
            errors.append(predicted / measured - 1)
            cells = [
                {True: "yes", False: "no"}[s] if isinstance(s, bool) else str(s) for s in settings
            ]
            sizes = (
                f"{predicted / 2**20:,.0f} MiB | {measured / 2**20:,.0f} MiB | {errors[-1]:+.1%}"
            )
            print(f"| {model.split('/')[-1]} | {' | '.join(cells)} | {sizes} |", flush=True)
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    action = {"generate": generate, "measure": measure}[sys.argv[1]] if sys.argv[1:] else main
    sys.exit(action(*sys.argv[2:]))
