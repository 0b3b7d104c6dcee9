"""A run's output folder: what it was started with, its checkpoints and its results."""

from __future__ import annotations

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write

RUN_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def plot(self) -> Path:
        return self.path / "loss.svg"

    @property
    def checkpoints(self) -> dict[int, Path]:
        found = {
            path.name.removeprefix("checkpoint-"): path for path in self.path.glob("checkpoint-*")
        }
        return {int(step): path for step, path in found.items() if step.isdecimal()}

    def read(self, name: str) -> dict[str, Any]:
        """`run` or `summary`; empty if it has not been written."""
        file = self.path / f"{name}.json"
        try:
            content: dict[str, Any] = json.loads(file.read_text())
        except FileNotFoundError:
            return {}
        except ValueError as error:
            raise UserError(
                f"{short_path(file)} is not valid JSON", "move that folder away"
            ) from error
        if content.get("version", 0) > RUN_VERSION:
            raise UserError(
                f"{short_path(file)} was written by a newer gpuready", "upgrade gpuready"
            )
        return content

    def write(self, name: str, content: dict[str, Any]) -> None:
        text = json.dumps({"version": RUN_VERSION, **content}, indent=2, default=str)
        atomic_write(self.path / f"{name}.json", text + "\n")

    def set_aside(self, *, keep_checkpoints: bool) -> Path | None:
        """Move what an earlier run made into a numbered folder: a GPU's hours went into it."""
        made = [self.adapter, self.plot, self.path / "summary.json"]
        made += [] if keep_checkpoints else self.checkpoints.values()
        if not (present := [path for path in made if path.exists()]):
            return None
        names = (self.path / f"previous-{number}" for number in itertools.count(1))
        folder = next(name for name in names if not name.exists())
        folder.mkdir()
        for path in present:
            path.rename(folder / path.name)
        return folder
