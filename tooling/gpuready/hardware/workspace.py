"""A scratch project with a generated model, in which our commands run as a user would run them."""

from __future__ import annotations

import json
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from gpuready.base import process
from gpuready.engine import tiny
from gpuready.findings import Finding, failed, skipped
from gpuready.machine.driver import read_driver
from gpuready.machine.gpu import Gpu

STEPS = 16
_COMMAND_TIMEOUT, _TEMPLATE_TOKENS = 600, 22
_WORDS = ("red", "green", "blue", "oak", "elm", "fir", "wren", "lark", "crow", "iron", "zinc")
_NOT_INSTALLED = ("torch.missing", "stack.missing", "cuda.no-toolkit")
# On a GPU, 450 million parameters: too large for any cache, and small enough for an 8 GB card.
# The embeddings are tied, so that generating a token reads every weight.
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_MODELS = {"cuda": (32000, 1536, 4096, 16), "cpu": (2048, 256, 704, 2)}


class Shape(NamedTuple):
    name: str
    batch: int
    length: int  # on a GPU; a quarter of it on the CPU
    four_bit: bool
    checkpointing: bool
    optimizer: str = "adamw_torch"
    killed: bool = False  # after its first checkpoint, and then resumed
    spread: bool = False  # over two GPUs, where there are two


SHAPES = (
    Shape("lora", 2, 512, four_bit=False, checkpointing=False, killed=True, spread=True),
    Shape("qlora", 1, 2048, True, True, "paged_adamw_8bit", killed=True),
    Shape("wide", 8, 512, four_bit=False, checkpointing=True),
    Shape("short", 1, 256, four_bit=True, checkpointing=False),
)


class Output(NamedTuple):
    finished: process.Finished
    json: dict[str, Any]

    @property
    def problem(self) -> Finding | None:
        """A package that is absent leaves the question open. All else fails."""
        if self.finished.ok and self.json:
            return None
        said = self.json.get("summary") or self.json.get("error")
        detail = said or f"it {self.finished.ending}: {self.finished.tail(3)}"
        cause = self.json.get("cause")
        blamed = (check for check in self.json.get("checks", ()) if check["code"] == cause)
        fix = next(blamed, self.json).get("fix")
        if cause in _NOT_INSTALLED:
            return skipped(detail, fix)
        return failed(cause or "hardware.failed", detail, fix)


@dataclass
class Workspace:
    folder: Path
    python: Path
    device: str
    outputs: dict[str, Output] = field(default_factory=dict)  # of each command, for the record

    @cached_property
    def gpus(self) -> tuple[Gpu, ...]:
        return read_driver().visible if self.device == "cuda" else ()

    @cached_property
    def model(self) -> Path:
        config = tiny.DENSE | dict(zip(_SIZES, _MODELS[self.device], strict=True))
        heads = config["hidden_size"] // 64
        config |= {"num_attention_heads": heads, "num_key_value_heads": heads // 4}
        config |= {"max_position_embeddings": 4096, "tie_word_embeddings": True}
        return tiny.write_tiny(self.folder / "model", config)

    def output_dir(self, shape: Shape) -> Path:
        return self.folder / "outputs" / shape.name

    def length(self, shape: Shape) -> int:
        return shape.length if self.device == "cuda" else shape.length // 4

    def processes(self, shape: Shape) -> int:
        return 2 if shape.spread and len(self.gpus) > 1 else 1

    def flags(self, shape: Shape) -> list[str]:
        """Those that make a command judge or start the run of that shape."""
        ranks = ["--nproc-per-node", "2"] if self.processes(shape) > 1 else []
        return ["--config", f"{shape.name}.yaml", "--device", self.device, *ranks]

    def write_recipe(self, shape: Shape) -> None:
        """Every row is of the full length, so that each step is the one that was predicted."""
        chance, length = random.Random(0), self.length(shape)
        with (self.folder / f"{shape.name}.jsonl").open("w", encoding="utf-8") as file:
            for _ in range(STEPS * shape.batch * self.processes(shape)):
                text = " ".join(chance.choices(_WORDS, k=length))  # a token for each letter
                turns = {"user": "Go", "assistant": text[: length - _TEMPLATE_TOKENS].strip()}
                messages = [{"role": role, "content": said} for role, said in turns.items()]
                print(json.dumps({"messages": messages}), file=file)
        recipe = {
            "model": {"base_model": self.model.name, "max_seq_length": length},
            "quantization": {"load_in_4bit": shape.four_bit},
            "training": {
                "output_dir": f"outputs/{shape.name}",
                "num_train_epochs": 1,
                "learning_rate": 0.001,
                "per_device_train_batch_size": shape.batch,
                "gradient_checkpointing": shape.checkpointing,
                "optim": shape.optimizer if self.device == "cuda" else "adamw_torch",
                "logging_steps": 1,
                "save_steps": STEPS // 4 if shape.killed else STEPS,
            },
            "data": {"dataset_path": f"{shape.name}.jsonl"},
        }
        (self.folder / f"{shape.name}.yaml").write_text(json.dumps(recipe), encoding="utf-8")

    def run(
        self,
        name: str,
        *arguments: str,
        needs_torch: bool = True,
        under: Sequence[process.Argument] = (),
        module: Sequence[str] = ("gpuready",),
    ) -> Output:
        python = ["--python", str(self.python)] if needs_torch else []
        finished = process.run(
            [*under, sys.executable, "-m", *module, *arguments, *python, "--json"],
            cwd=self.folder,
            # Threads that wait by spinning crawl when commands run side by side.
            env={"HF_HUB_OFFLINE": "1", "OMP_WAIT_POLICY": "PASSIVE"},
            timeout=_COMMAND_TIMEOUT,
        )
        try:
            self.outputs[name] = Output(finished, json.loads(finished.stdout))
        except ValueError:
            self.outputs[name] = Output(finished, {})
        return self.outputs[name]
