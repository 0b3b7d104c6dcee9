"""A run's output folder: what it was started with, its checkpoints and its results."""

from __future__ import annotations

import contextlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write, numbered_folder
from gpuready.base.system import uninterrupted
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
    def export(self) -> Path:
        return self.path / "export"

    @property
    def checkpoints(self) -> dict[int, Path]:
        return find_checkpoints(self.path)

    @property
    def _results(self) -> list[Path]:
        return [self.adapter, self.plot, self.path / "summary.json"]

    def unfinished_step(self) -> int | None:
        """The step from which `train --resume` would go on, if a run here has not finished."""
        with contextlib.suppress(UserError, OSError):  # `require_ours` reports these
            if "identity" in self.read("run") and not self.has_finished():
                return max(self.checkpoints, default=None)
        return None

    def has_finished(self) -> bool:
        return bool(self.read("summary").get("finished")) and self.adapter.exists()

    def log(self, node: str) -> Path:
        """A run appends to it, unless that name is taken by a file of the user's."""
        path = self.path / ("train.log" if node == "0" else f"train-{node}.log")
        is_taken = path.exists() and not _is_our_log(path)
        return path.with_name(f"gpuready-{path.name}") if is_taken else path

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
        """Move an earlier run into a numbered folder, in which it can be resumed or exported.

        A run that is being extended keeps its checkpoints and its log.
        """
        progress = [] if keep_checkpoints else [*self.checkpoints.values(), self.path / BEST]
        if not any(path.exists() for path in (*self._results, *progress)):
            return None  # a run.json alone may be this very run's, from a node that shares the disk
        made = [*self._results, *progress, self.evaluation]
        made += [self.export] if (self.export / "export.json").exists() else []
        made += [] if keep_checkpoints else filter(_is_our_log, self.path.glob("*train*.log"))
        folder = numbered_folder(self.path / "previous")
        with uninterrupted():
            if (record := self.path / "run.json").exists():
                shutil.copy2(record, folder)  # first, so that no checkpoint is ever without it
            for path in filter(Path.exists, made):
                path.rename(folder / path.name)
        return folder


def _is_our_log(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(64).startswith(b"gpuready train on ")
    return False
