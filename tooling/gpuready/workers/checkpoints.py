"""Which folders of a run are our checkpoints. Users keep their own copies beside them."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from pathlib import Path

BEST = ".best-adapter"  # so far, until the run ends and it becomes the result
RECORD, TEMPLATE = "gpuready.json", "chat_template.jinja"  # older checkpoints lack these
_NAME = re.compile(r"checkpoint-([0-9]{1,18})(\.gpuready)*")
_FILES = {
    "adapter_config.json", "adapter_model.safetensors", "trainer_state.json", "state.json",
    "state.safetensors",
}  # fmt: skip


def find_checkpoints(output: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = {step: path for path in output.glob("checkpoint-*") if (step := _step_of(path))}
    return dict(sorted(found.items()))


def checkpoint_path(output: Path, step: int) -> Path:
    """Where that step's checkpoint is, or can go."""
    path = output / f"checkpoint-{step}"
    while (path.exists() or path.is_symlink()) and not _step_of(path):
        path = path.with_name(f"{path.name}.gpuready")
    return path


def rotate(output: Path, kept: int) -> None:
    """Delete all but the newest. One to which the user has added a file stays."""
    for path in list(find_checkpoints(output).values())[:-kept]:
        with contextlib.suppress(FileNotFoundError):  # a node that shares the disk was first
            if {file.name for file in path.iterdir()} <= {*_FILES, RECORD, TEMPLATE}:
                shutil.rmtree(path)


def _step_of(path: Path) -> int | None:
    """None unless it has our files, and the name that we gave it."""
    name = _NAME.fullmatch(path.name)
    if not name or path.is_symlink() or not all((path / file).is_file() for file in _FILES):
        return None
    try:
        step: int = json.loads((path / "trainer_state.json").read_bytes())["global_step"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return step if str(step) == name[1] else None
