"""Asking a running Trainer for a checkpoint, through `workers/saver` and a folder of files."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpuready import workers

_SITE = Path(workers.__file__).with_name("saver")


class State(msgspec.Struct):
    step: int
    steps: int
    longest: float  # seconds from one step's end to the next, with any evaluation and save
    folder: str
    limit: int | None  # of checkpoints
    ranks: int
    can_save: bool
    has_ended: bool


@dataclass(frozen=True)
class Saver:
    folder: Path
    resumes_in: Path | None = None  # a run that begins afresh in that folder is ended at once

    @property
    def variables(self) -> dict[str, str]:
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")])),
            "GPUREADY_SAVER": str(self.folder),
            "GPUREADY_RESUMES_IN": os.path.realpath(self.resumes_in) if self.resumes_in else "",
        }

    @property
    def state(self) -> State | None:
        """None until a Trainer has begun, and for ever in a run that has none."""
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode((self.folder / "state.json").read_bytes(), type=State)
        return None

    def ask(self) -> bool:
        """Whether there is a Trainer that will answer."""
        if (state := self.state) and state.can_save and not state.has_ended:
            with contextlib.suppress(OSError):
                (self.folder / "ask").touch()
                return True
        return False

    @property
    def has_saved(self) -> bool:
        return bool((state := self.state) and len([*self.folder.glob("saved-*")]) >= state.ranks)
