"""A training's observed settings, to be read as a config's keys are."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

from gpuready.findings import Place
from gpuready.plan.run_plan import Setting
from gpuready.recipe.document import Document
from gpuready.trainers.config_file import ConfigFile
from gpuready.workers.messages.observer import CELL, Line, Training

T = TypeVar("T")

# For a setting that no keyword gives: the call that would take it. Others are the arguments'.
_MADE_BY = {
    "model": ("dtype", "attn_implementation", "device_map", "trust_remote_code"),
    "quantization": ("load_in_4bit", "load_in_8bit", "bnb_4bit_compute_dtype"),
    "adapter": (
        "r",
        "lora_alpha",
        "lora_dropout",
        "target_modules",
        "modules_to_save",
        "peft_type",
    ),
    "trainer": ("compute_metrics", "data_collator"),
    "train": ("resume_from_checkpoint",),
}
_SPELLINGS = {"dtype": "torch_dtype", "max_length": "max_seq_length", "learning_rate": "lr"}
_IN_A_LOOP = {
    "per_device_train_batch_size": "batch_size", "learning_rate": "lr",
    "gradient_accumulation_steps": "the number of batches in a step",
    "num_train_epochs": "the number of epochs",
}  # fmt: skip


def place_of(line: Line) -> Place:
    return Place(*line) if CELL in line[0] else Place.of(Path(line[0]), line[1])


class Observed(ConfigFile):
    def __init__(self, training: Training):
        self.lines = training["lines"]
        super().__init__(Path(training["values"]["folder"]), Document(training["values"], {}, ()))
        self._flags: dict[str, str] = {
            flag[2:].replace("-", "_"): flag for flag in self.values["flags"]
        }
        # Then a setting that it does not give would be one more flag.
        self.takes_flags = "output_dir" in self._flags and "output_dir" not in self.lines

    def spelt(self, key: str) -> str:
        if key in self.lines:
            return key
        if "trainer" not in self.values and key in _IN_A_LOOP:
            return _IN_A_LOOP[key]
        if (other := _SPELLINGS.get(key)) in self.lines:
            return str(other)
        is_argument = self.takes_flags and not any(key in keys for keys in _MADE_BY.values())
        return self._flags.get(key, f"--{key}" if is_argument else key)

    def setting(self, key: str, value: T) -> Setting[T]:
        spelt = self.spelt(key)
        return Setting(
            value, spelt, self.place(key), not (spelt in self.lines or key in self._flags)
        )

    def place(self, key: str) -> tuple[Place, ...]:
        if (spelt := self.spelt(key)).startswith("--"):
            return (Place(spelt),)
        maker = next((name for name, keys in _MADE_BY.items() if key in keys), "arguments")
        names = (spelt, maker, "model" if maker == "quantization" else "optimizer", "train")
        found = [place_of(self.lines[name]) for name in names if name in self.lines]
        # Its remedy is another argument of the same call.
        return tuple(dict.fromkeys(found[: 2 if key == "compute_metrics" else 1]))

    def resolve(self, path: str | Path) -> Path:
        return self.path / path
