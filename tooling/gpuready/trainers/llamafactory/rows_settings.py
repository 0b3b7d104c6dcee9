"""The keys of a LLaMA-Factory config that decide how a row is rendered, masked and packed."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from gpuready.trainers.config_file import ConfigFile
from gpuready.trainers.llamafactory import rows_template
from gpuready.trainers.source import Source


class Settings:
    def __init__(self, file: ConfigFile, stage: str, installed: Source | None):
        self.installed = installed
        self.template_name = file.get("template", str, "")
        self.default_system = file.get("default_system", str, None).value
        self.trains_prompt = file.flag("train_on_prompt").value
        self.masks_history = file.flag("mask_history").value
        self.keeps_thoughts = file.flag("preserve_thinking").value
        # Here alone null means something: an empty thought is added, but not trained.
        self.thinks = file.get(
            "enable_thinking", bool, None if "enable_thinking" in file.values else True
        ).value
        self.asked_to_pack = file.flag("neat_packing").value or file.flag("packing").value
        self.packs = stage in ("sft", "pt") and (
            self.asked_to_pack or file.flag("packing", stage == "pt").value
        )

    @cached_property
    def registered(self) -> dict[str, Any]:
        return rows_template.registered(self.installed) if self.installed else {}

    @cached_property
    def template(self) -> rows_template.Template | None:
        """The one that is named, if the installed source shows it."""
        arguments = self.registered.get(self.template_name.value)
        return rows_template.from_arguments(arguments) if arguments else None
