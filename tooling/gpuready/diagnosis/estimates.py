"""The preflight's seconds for a step on this machine, kept for a later `watch` of the same run."""

from __future__ import annotations

import contextlib
import os
import platform
from collections.abc import Sequence
from pathlib import Path

from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write, fingerprint, hash_file
from gpuready.observe.command import scripts_in
from gpuready.project import Project


def remember(project: Project, step_seconds: float) -> None:
    with contextlib.suppress(OSError):
        atomic_write(project.state("estimates") / _key(project), str(step_seconds))


def recall(command: Sequence[str], config: Project | None) -> float | None:
    with contextlib.suppress(OSError, ValueError, UserError):
        project = config or Project.find().running(command)
        return float((project.state_folder / "estimates" / _key(project)).read_bytes())
    return None


def _key(project: Project) -> str:
    configs = (Path(word) for word in project.words if word.endswith((".yaml", ".yml", ".json")))
    files = filter(None, (project.recipe_path, *scripts_in(project.words)[:1], *configs))
    machine = platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return fingerprint(project.words, project.overrides, list(map(hash_file, files)), machine)
