"""A trained adapter's folder, and what the run that made it recorded."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.model.files import ModelFiles
from gpuready.model.weights import read_json, read_weights
from gpuready.plan.folder import RunFolder

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Adapter:
    folder: Path

    @classmethod
    def checked(cls, folder: Path) -> Adapter:
        if not (folder / _CONFIG).exists():
            inner, fix = RunFolder(folder).adapter, f"name the folder that has {_CONFIG}"
            fix += f", {short_path(inner)}" if (inner / _CONFIG).exists() else ""
            raise UserError(f"{short_path(folder)} holds no adapter", fix)
        adapter = cls(folder)
        if len(adapter.files) < 2:
            raise UserError(f"{short_path(folder)} has no {_WEIGHTS[0]}", "copy the whole adapter")
        if (weights := adapter.files[1]).suffix == ".safetensors":
            read_weights([weights])  # raises if it was cut short
        return adapter

    @property
    def files(self) -> list[Path]:
        return [path for name in (_CONFIG, *_WEIGHTS) if (path := self.folder / name).exists()]

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / _CONFIG)

    @property
    def base_model(self) -> str | None:
        return self.config.get("base_model_name_or_path")

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Empty unless it lies in the folder of its run."""
        return dict(RunFolder(self.folder.parent).read("run").get("identity", {}))

    @cached_property
    def summary(self) -> dict[str, Any]:
        return RunFolder(self.folder.parent).read("summary")

    def section(self, name: str) -> dict[str, Any]:
        """That section of the recipe, as it was when the adapter was trained. Empty if unknown."""
        keys = (key for key in self.identity if key.startswith(f"{name}."))
        recorded = {key.removeprefix(f"{name}."): self.identity[key] for key in keys}
        return recorded or dict(self.summary.get("recipe", {}).get(name, {}))

    def other_commit(self, base: ModelFiles) -> str | None:
        """A warning, if the Hub's model has changed since."""
        if base.commit and (commit := self.summary.get("model_commit")) not in (None, base.commit):
            return f"this adapter was trained on commit {commit}, not on {base.commit}"
        return None
