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
from gpuready.workers.checkpoints import BEST, find_checkpoints

RUN_VERSION = 1
_ELSEWHERE = "move it away, or name another training.output_dir"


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
    def evaluation(self) -> Path:
        return self.path / "evaluation.html"

    @property
    def checkpoints(self) -> dict[int, Path]:
        return find_checkpoints(self.path)

    @property
    def _results(self) -> list[Path]:
        return [self.adapter, self.plot, self.path / "summary.json"]

    def require_ours(self) -> None:
        """Raise if a name that a run writes is taken by something that no run of ours wrote."""
        foreign = [] if "identity" in self.read("run") else [self.path / "run.json", *self._results]
        if self.adapter.is_symlink() or not (self.adapter / "adapter_config.json").exists():
            foreign.append(self.adapter)
        for path in foreign:
            if path.exists() or path.is_symlink():
                raise UserError(
                    f"{short_path(path)} is in the run's way, and gpuready did not write it",
                    _ELSEWHERE,
                )

    def read(self, name: str) -> dict[str, Any]:
        """`run` or `summary`; empty if we have not written it."""
        file = self.path / f"{name}.json"
        try:
            content = json.loads(file.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except ValueError as error:
            raise UserError(f"{short_path(file)} is not valid JSON", _ELSEWHERE) from error
        if not isinstance(content, dict) or not isinstance(content.get("version"), int):
            return {}
        if content["version"] > RUN_VERSION:
            raise UserError(
                f"{short_path(file)} was written by a newer gpuready", "upgrade gpuready"
            )
        return content

    def write(self, name: str, content: dict[str, Any]) -> None:
        text = json.dumps({"version": RUN_VERSION, **content}, indent=2, default=str)
        atomic_write(self.path / f"{name}.json", text + "\n")

    def set_aside(self, *, keep_checkpoints: bool) -> Path | None:
        """Move what an earlier run made into a numbered folder: a GPU's hours went into it."""
        progress = [*self.checkpoints.values(), self.path / BEST]
        judged = [self.evaluation] if self.adapter.exists() else []
        made = [*self._results, *judged, *([] if keep_checkpoints else progress)]
        if not (present := [path for path in made if path.exists()]):
            return None
        names = (self.path / f"previous-{number}" for number in itertools.count(1))
        folder = next(name for name in names if not name.exists())
        folder.mkdir()
        for path in present:
            path.rename(folder / path.name)
        return folder
