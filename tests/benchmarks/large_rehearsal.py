"""How long `preflight --for-gpu` takes to rehearse and trace a 7B model on the CPU.

    python tests/benchmarks/large_rehearsal.py

The model has the shapes of Qwen2.5-7B. Its weights are a sparse file, which is never read.
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

from gpuready.machine.target import choose_target
from gpuready.project import Project

sys.path.append(str(Path(__file__).parent.parent))
from standins import project as small

VOCABULARY, WIDTH, HIDDEN, LAYERS, SHARED = 152_064, 3584, 18_944, 28, 512
TARGET_SECONDS = 30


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


def main():
    with tempfile.TemporaryDirectory() as scratch:
        project = small.Project(Path(scratch, "project"))
        write_sparse_weights(project.model / "model.safetensors")
        project.edit(
            "config.json", model_type="qwen2", vocab_size=VOCABULARY, hidden_size=WIDTH,
            intermediate_size=HIDDEN, num_hidden_layers=LAYERS, num_attention_heads=28,
            num_key_value_heads=4, max_position_embeddings=32768, tie_word_embeddings=False,
        )  # fmt: skip
        project.set(
            model={"max_seq_length": 2048},
            quantization={"load_in_4bit": True},
            training={"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8},
        )
        rows = ({"messages": small.turns(f"Say {n}", "red " * 2000)} for n in range(8))
        small.write_lines(project.train, rows)
        command = [sys.executable, "-m", "gpuready", "preflight", "--json", "--for-gpu", "A100",
                   "--python", choose_target(Project.find()).python]  # fmt: skip
        done = subprocess.run(command, cwd=project.root, stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    checks = {check["id"]: check for check in report["checks"]}
    for name in ("run.rehearsal", "run.memory"):
        print(f"{name}: {checks[name]['seconds']:.0f} s; {checks[name]['detail']}")
    print(report["summary"])
    return int(done.returncode or checks["run.rehearsal"]["seconds"] > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
