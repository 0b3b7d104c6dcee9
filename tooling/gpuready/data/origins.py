"""From a line of a prepared file back to the source line that a user must edit."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import msgspec

from gpuready.data.manifest import Outputs, read_manifest
from gpuready.files import hash_file
from gpuready.findings import Place
from gpuready.project import Project


def places(project: Project, path: Path, lines: Sequence[int]) -> list[Place]:
    """Each line, followed by its source where `prepare` wrote this very file."""
    sources = _sources(project, path, set(lines))
    return [place for line in lines for place in (Place.of(path, line), sources.get(line)) if place]


def _sources(project: Project, path: Path, lines: set[int]) -> dict[int, Place]:
    outputs = Outputs.of(project, project.require_recipe().data)
    split, manifest = "train" if path == outputs.train else "eval", read_manifest(outputs)
    if (
        not manifest
        or not outputs.origins.exists()
        or manifest.outputs.get(split) != hash_file(path)
    ):
        return {}
    found = {}
    with outputs.origins.open("rb") as file:
        for origin in map(msgspec.json.decode, file):
            if origin["split"] == split and origin["row"] in lines:
                found[origin["row"]] = Place.of(project.resolve(origin["file"]), origin["line"])
                if len(found) == len(lines):
                    break
    return found
