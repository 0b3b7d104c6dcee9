"""The keys of a TRL config that decide how a row is rendered, masked and cut."""

from __future__ import annotations

from functools import cached_property
from typing import Literal

from gpuready.plan.run_plan import Method
from gpuready.trainers.config_file import ConfigFile
from gpuready.trainers.source import Source

RELEASE = "1.20.0"


class Settings:
    def __init__(self, file: ConfigFile, method: Method, installed: Source | None):
        self.file, self.method, self.installed = file, method, installed
        self.text_column = file.get("dataset_text_field", str, "text")
        self.template_path = file.get("chat_template_path", str, "")
        only = file.flag("assistant_only_loss")
        self.answers_only = only.to(only.value and self.method == "sft")
        self.masks_prompt = file.flag("completion_only_loss", True).value
        self.keeps_end = (
            file.get("truncation_mode", Literal["keep_start", "keep_end"], "").value == "keep_end"
        )
        strategy = file.get("packing_strategy", str, "bfd").value
        self.packing = strategy if file.flag("packing").value and self.method == "sft" else None

    @cached_property
    def replaces_text_prompt(self) -> bool:
        """Older releases take the prompt from the pair when the column is not messages."""
        path = self.installed and self.installed.file(f"trl/trainer/{self.method}_trainer.py")
        return bool(path and b"maybe_extract_prompt" in path.read_bytes())
