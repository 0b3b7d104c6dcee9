"""The runs that the parts train, and their files."""

from __future__ import annotations

import json
import random
import shutil
from pathlib import Path
from typing import NamedTuple

from gpuready import workers
from gpuready.hardware.workspace import Workspace

STEPS = 16
_TEMPLATE_TOKENS = 22
_WORDS = ("red", "green", "blue", "oak", "elm", "fir", "wren", "lark", "crow", "iron", "zinc")
_SCRIPT = Path(workers.__file__).with_name("sample_script.py")


class Shape(NamedTuple):
    name: str
    batch: int
    tokens: int  # of a row on a GPU; a quarter of that on the CPU
    four_bit: bool = False
    checkpointing: bool = True
    paged: bool = False
    fp16: bool = False
    sharded: bool = False
    is_script: bool = False
    killed: bool = True  # after its first checkpoint, and then resumed
    spread: bool = False  # over two GPUs, where there are two

    def length(self, workspace: Workspace) -> int:
        return self.tokens if workspace.device == "cuda" else self.tokens // 4

    def processes(self, workspace: Workspace) -> int:
        if workspace.device == "cpu":
            return 2 if self.sharded else 1
        return 2 if self.spread and len(workspace.gpus) > 1 else 1

    def output(self, workspace: Workspace) -> Path:
        return workspace.folder / "outputs" / self.name


LORA = Shape("lora", 2, 512, checkpointing=False, spread=True)
QLORA = Shape("qlora", 1, 2048, four_bit=True, paged=True)
SCRIPT = Shape("script", 2, 1024, is_script=True, killed=False)
FP16 = Shape("fp16", 8, 512, fp16=True)
SHARDED = Shape("sharded", 2, 1024, sharded=True, spread=True)
SHARDED_QLORA = Shape(
    "sharded-qlora", 1, 256, True, checkpointing=False, sharded=True, killed=False, spread=True
)


def write_run(workspace: Workspace, shape: Shape) -> list[str]:
    """Returns the flags that make a command judge or start it."""
    data, flags = _write_rows(workspace, shape), ["--device", workspace.device]
    flags += workspace.python_flag
    model, length = workspace.model.name, shape.length(workspace)
    output = f"outputs/{shape.name}"
    if shape.is_script:
        shutil.copyfile(_SCRIPT, workspace.folder / "train.py")
        words = [model, data, output, str(shape.batch), str(length)]
        # The script is ours, so it may also run where the kernel cannot contain it, as in gVisor.
        return [*flags, "--uncontained", "--", "python", "train.py", *words]
    recipe = {
        "model": {"base_model": model, "max_seq_length": length},
        "quantization": {"load_in_4bit": shape.four_bit},
        # bitsandbytes pages only the state of tensors that have 100,000 numbers or more.
        "lora": {"r": 128 if shape.paged else 16},
        "training": {
            "output_dir": output,
            "num_train_epochs": 1,
            "learning_rate": 0.001,
            "per_device_train_batch_size": shape.batch,
            "gradient_checkpointing": shape.checkpointing,
            "optim": "paged_adamw_8bit" if shape.paged else "adamw_torch",
            "sharding": "fsdp" if shape.sharded else "none",
            "logging_steps": 1,
            "save_steps": STEPS // 4 if shape.killed else STEPS,
            **({"fp16": True, "bf16": False} if shape.fp16 else {}),
        },
        "data": {"dataset_path": data},
    }
    (workspace.folder / f"{shape.name}.yaml").write_text(json.dumps(recipe), encoding="utf-8")
    ranks = ["--nproc-per-node", "2"] if shape.processes(workspace) > 1 else []
    return [*flags, "--config", f"{shape.name}.yaml", *ranks]


def _write_rows(workspace: Workspace, shape: Shape) -> str:
    """Every row is of the full length, so that each step is the one that was predicted."""
    chance, length, name = random.Random(0), shape.length(workspace), f"{shape.name}.jsonl"
    with (workspace.folder / name).open("w", encoding="utf-8") as file:
        for _ in range(STEPS * shape.batch * shape.processes(workspace)):
            text = " ".join(chance.choices(_WORDS, k=length))  # a token for each letter
            turns = {"user": "Go", "assistant": text[: length - _TEMPLATE_TOKENS].strip()}
            messages = [{"role": role, "content": said} for role, said in turns.items()]
            print(json.dumps({"messages": messages}), file=file)
    return name
