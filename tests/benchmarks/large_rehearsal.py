"""The CPU time and memory of a whole `preflight --for-gpu` of a 7B model, as a config and a script.

    python tests/benchmarks/large_rehearsal.py PYTHON

PYTHON has TRL. The model has the shapes of Qwen2.5-7B, in a sparse file that is never read.
"""

import json
import math
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))
from standins import project as small
from standins.trainers import TrainerProject

VOCABULARY, WIDTH, HIDDEN, LAYERS, SHARED = 152_064, 3584, 18_944, 28, 512
MOST_BYTES = 3e9
SETTINGS = {
    "max_length": 2048, "load_in_4bit": True, "dtype": "bfloat16", "bf16": True,
    "lora_target_modules": "all-linear", "gradient_accumulation_steps": 8, "save_steps": 100,
    "test_split_size": 0.02, "eval_strategy": "steps", "eval_steps": 100,
}  # fmt: skip
SCRIPT = """
import datasets, peft, torch, transformers, trl
four_bit = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
model = transformers.AutoModelForCausalLM.from_pretrained(
    "model", quantization_config=four_bit, dtype=torch.bfloat16, device_map="auto")
data = datasets.load_dataset("json", data_files="train.jsonl", split="train")
args = trl.SFTConfig("out", max_length=2048, per_device_train_batch_size=2, save_steps=100,
                     gradient_accumulation_steps=8)
trainer = trl.SFTTrainer(model, args, train_dataset=data, peft_config=peft.LoraConfig(r=16))
trainer.train()
trainer.save_model("adapter")
"""


def write_sparse_weights(path):
    parts = {"input_layernorm.weight": [WIDTH], "post_attention_layernorm.weight": [WIDTH]}
    for name, rows in {"q": WIDTH, "k": SHARED, "v": SHARED}.items():
        parts[f"self_attn.{name}_proj.weight"] = [rows, WIDTH]
        parts[f"self_attn.{name}_proj.bias"] = [rows]
    parts["self_attn.o_proj.weight"] = [WIDTH, WIDTH]
    parts |= {f"mlp.{name}_proj.weight": [HIDDEN, WIDTH] for name in ("gate", "up")}
    parts["mlp.down_proj.weight"] = [WIDTH, HIDDEN]
    shapes = {f"model.layers.{n}.{name}": s for n in range(LAYERS) for name, s in parts.items()}
    shapes |= {f"{name}.weight": [VOCABULARY, WIDTH] for name in ("model.embed_tokens", "lm_head")}
    shapes["model.norm.weight"] = [WIDTH]
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def write_rows(project, count):
    chance = random.Random(0)
    texts = (
        " ".join(chance.choices(small.WORDS, k=chance.randint(100, 800))) for _ in range(count)
    )
    rows = ({"messages": small.turns(f"Say {n}", text)} for n, text in enumerate(texts))
    small.write_lines(project.train, rows)


def measure(name, project, python, words, most_seconds):
    """True if it is ready within the limits."""
    command = [sys.executable, "-m", "gpuready", "preflight", "--json", "--for-gpu", "A100",
               "--python", python, *words]  # fmt: skip
    child = subprocess.Popen(command, cwd=project.root, stdout=subprocess.PIPE)
    report = json.loads(child.stdout.read())
    usage = os.wait4(child.pid, 0)[2]
    seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
    slow = (f"{c['id']} {c['seconds']:.0f}" for c in report["checks"] if c["seconds"] > 2)
    print(f"{name}: {seconds:.1f} CPU seconds, {peak / 1e9:.2f} GB, {report['verdict']}")
    print(f"  wall seconds: {', '.join(slow)}; {report['summary']}", flush=True)
    return report["verdict"] == "ready" and seconds <= most_seconds and peak <= MOST_BYTES


def main(python):
    with tempfile.TemporaryDirectory() as scratch:
        project = small.Project(Path(scratch, "project"))
        write_sparse_weights(project.model / "model.safetensors")
        project.edit(
            "config.json", model_type="qwen2", vocab_size=VOCABULARY, hidden_size=WIDTH,
            intermediate_size=HIDDEN, num_hidden_layers=LAYERS, num_attention_heads=28,
            num_key_value_heads=4, max_position_embeddings=32768, tie_word_embeddings=False,
        )  # fmt: skip
        TrainerProject(project, None, python, "trl", SETTINGS)
        (project.root / "train.py").write_text(SCRIPT)
        config, script = ["--config", "run.yaml"], ["--", "python", "train.py"]
        write_rows(project, 5_000)
        results = [
            measure("config, 5,000 rows", project, python, config, 60),
            measure("the same again", project, python, config, 3),
            measure("script, 5,000 rows", project, python, script, math.inf),
        ]
        write_rows(project, 50_000)
        results.append(measure("config, 50,000 rows", project, python, config, math.inf))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
