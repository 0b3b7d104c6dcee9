"""From a line of a prepared file back to the source line that a user must edit."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gpuready.base.commands import short_path
from gpuready.data.manifest import read_manifest
from gpuready.data.outputs import Origin, Outputs
from gpuready.data.sources import HUB_PREFIX
from gpuready.findings import Place
from gpuready.project import Project


def places(project: Project, path: Path, sha256: str, lines: Sequence[int]) -> list[Place]:
    """The lines, each followed by its source where `prepare` wrote this very file."""
    sources = _sources(project, path, sha256, set(lines)) if lines else {}
    pairs = ((Place.of(path, line), sources.get(line)) for line in lines)
    return [place for pair in pairs for place in pair if place]


def _sources(project: Project, path: Path, sha256: str, lines: set[int]) -> dict[int, Place]:
    outputs = Outputs.of(project, project.require_recipe().data)
    split, manifest = "train" if path == outputs.train else "eval", read_manifest(outputs)
    if not manifest or not outputs.origins.exists() or manifest.outputs.get(split) != sha256:
        return {}
    found = {}
    with contextlib.suppress(ValueError), outputs.origins.open("rb") as file:
        for origin in map(msgspec.json.Decoder(Origin).decode, file):
            if origin.split == split and origin.row in lines:
                remote = origin.file.startswith(HUB_PREFIX)
                name = origin.file if remote else short_path(project.resolve(origin.file))
                found[origin.row] = Place(name, origin.line)
                if len(found) == len(lines):
                    break
    return found
