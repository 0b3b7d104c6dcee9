"""A model named by a folder or a Hub name, as files on this disk."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from gpuready.base.commands import short_path
from gpuready.base.files import atomic_write, fingerprint
from gpuready.model import hub
from gpuready.model.errors import Damaged, IsAdapter, NotCached, Unavailable
from gpuready.model.weights import (
    PICKLED_INDEX,
    Weights,
    pickled_files,
    read_json,
    read_range,
    read_weights,
    weight_files,
)
from gpuready.project import Project

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    weights: Weights
    commit: str | None = None  # for a model from the Hub

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json, with a multimodal model's language settings at the top."""
        config = read_json(self.folder / "config.json")
        return {**(config.get("text_config") or {}), **config}

    @property
    def bytes_to_download(self) -> int:
        sizes = self.weights.file_sizes
        return sum(size for file, size in sizes.items() if not (self.folder / file).exists())

    def read(self, file: str, start: int, end: int) -> bytes:
        """Part of a weight file, from the Hub if it has not been downloaded."""
        if self.commit and not (self.folder / file).exists():
            return hub.fetch_range(self.name, self.commit, file, start, end)
        return read_range(self.folder / file, start, end)

    def download(self) -> None:
        """Make sure that the weights are in `folder`."""
        if self.commit and not all(
            (self.folder / file).exists() for file in self.weights.file_sizes
        ):
            hub.fetch_weights(self.name, self.commit, self.weights)


def open_model(
    project: Project,
    name: str,
    *,
    revision: str | None = None,
    offline: bool = False,
    needs_weights: bool = True,
) -> ModelFiles:
    """All of a model but its weights. What is cached is used without asking the network."""
    folder = project.resolve(name)
    if folder.is_dir():
        return _open_folder(name, folder, needs_weights)
    if folder.exists() or not _HUB_NAME.fullmatch(name):
        raise Unavailable(
            f"{name} is neither a folder in {project.root} nor a Hub name",
            "name the folder that holds config.json, or a model such as owner/name",
        )
    if (snapshot := _snapshot(project, name, revision)) and (
        weights := _known_weights(project, snapshot)
    ):
        return ModelFiles(name, snapshot, weights, snapshot.name)
    if offline:
        raise NotCached(f"{name} is in no local cache", project.command("preflight"))
    snapshot, weights = hub.fetch_description(name, revision)
    atomic_write(_headers_file(project, snapshot), msgspec.json.encode(weights))
    _remember(_snapshot_file(project, name, revision), snapshot)
    return ModelFiles(name, snapshot, weights, snapshot.name)


def _open_folder(name: str, folder: Path, needs_weights: bool) -> ModelFiles:
    files = weight_files(folder) or pickled_files(folder)
    described = (folder / "config.json").exists()
    if not (files and described) and (folder / hub.ADAPTER_CONFIG).exists():
        raise IsAdapter(name, read_json(folder / hub.ADAPTER_CONFIG))
    if not described:
        raise Damaged(f"{short_path(folder)} has no config.json", "name the folder that holds it")
    shards = any(folder.glob("pytorch_model-*.bin"))
    if not files and (needs_weights or shards or any(folder.glob("*.safetensors"))):
        lacking = PICKLED_INDEX if shards else "model.safetensors, and no index of its shards"
        raise Damaged(f"{short_path(folder)} has no {lacking}")
    return ModelFiles(name, folder, read_weights(files))


def _snapshot(project: Project, name: str, revision: str | None) -> Path | None:
    """Importing the Hub's client takes 0.2 s, so its answer is kept until another commit comes."""
    record = _snapshot_file(project, name, revision)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        folder, stamp = msgspec.json.decode(record.read_bytes(), type=tuple[str, int])
        if (Path(folder) / "config.json").exists() and _stamp(Path(folder)) == stamp:
            return Path(folder)
    if snapshot := hub.cached_snapshot(name, revision):
        _remember(record, snapshot)
    return snapshot


def _remember(record: Path, snapshot: Path) -> None:
    atomic_write(record, msgspec.json.encode([str(snapshot), _stamp(snapshot)]))


def _stamp(snapshot: Path) -> int:
    return snapshot.parent.stat().st_mtime_ns


def _snapshot_file(project: Project, name: str, revision: str | None) -> Path:
    return project.state("snapshots") / f"{fingerprint(name, revision, hub.cache_folder())}.json"


def _known_weights(project: Project, snapshot: Path) -> Weights | None:
    """None unless the snapshot is whole enough to judge: others may have fetched only a part."""
    if not all((snapshot / name).exists() for name in ("tokenizer.json", "tokenizer_config.json")):
        return None
    files = weight_files(snapshot) or pickled_files(snapshot)
    if files and all(file.exists() for file in files):
        return read_weights(files)
    try:
        return msgspec.json.decode(_headers_file(project, snapshot).read_bytes(), type=Weights)
    except (OSError, msgspec.DecodeError):
        return None


def _headers_file(project: Project, snapshot: Path) -> Path:
    return project.state("headers") / f"{snapshot.name}.json"
