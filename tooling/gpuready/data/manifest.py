"""The record of what `prepare` read and wrote, from which we tell whether that still holds."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import msgspec

from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.base.files import hash_file
from gpuready.data.outputs import Outputs, Rejection, holds
from gpuready.data.sources import Source, from_root, hub_name, open_source
from gpuready.project import Project
from gpuready.recipe.schema import Data

MANIFEST_VERSION = 1


class Flags(msgspec.Struct, frozen=True, kw_only=True):
    """What the command line added to the recipe. Paths are from the project's root."""

    sources: tuple[str, ...] = ()
    columns: dict[str, str] = {}
    include_ingested: bool = False
    include_synthetic: bool = False

    def arguments(self, project: Project) -> list[str]:
        words = [
            word for source in self.sources for word in ("--source", _as_typed(project, source))
        ]
        if self.columns:
            words += [
                "--columns",
                ",".join(f"{part}={name}" for part, name in self.columns.items()),
            ]
        return (
            words
            + ["--include-ingested"] * self.include_ingested
            + ["--include-synthetic"] * self.include_synthetic
        )


def _as_typed(project: Project, source: str) -> str:
    return source if hub_name(source, project.root) else short_path(project.resolve(source))


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    sources: tuple[str, ...]
    synthetic_sources: tuple[str, ...]
    columns: dict[str, str]
    eval_split: float
    seed: int

    @classmethod
    def of(cls, data: Data, flags: Flags) -> Settings:
        return cls(
            sources=(flags.sources or data.sources)
            + (data.ingested_sources if flags.include_ingested else ()),
            synthetic_sources=data.synthetic_sources if flags.include_synthetic else (),
            columns=flags.columns or data.columns,
            eval_split=data.eval_split,
            seed=data.seed,
        )

    @property
    def patterns(self) -> tuple[str, ...]:
        return self.sources + self.synthetic_sources


class Counts(msgspec.Struct, kw_only=True):
    read: int = 0
    train: int = 0
    eval: int = 0
    duplicates: int = 0
    rejected: int = 0


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    version: int = MANIFEST_VERSION
    flags: Flags
    settings: Settings
    inputs: dict[str, str]  # path to SHA-256
    outputs: dict[str, str | None]
    counts: Counts
    datasets: dict[str, str] = {}  # each Hub source, to the commit that was read
    ignored_fields: list[str] | None = None  # None in the first release's manifests


def read_manifest(outputs: Outputs) -> Manifest | None:
    """None if there is none, or if that file is someone else's."""
    try:
        content = msgspec.json.decode(outputs.manifest.read_bytes())
        if (
            isinstance(content, dict)
            and "settings" in content
            and content.get("version", 0) > MANIFEST_VERSION
        ):
            raise UserError(
                f"{short_path(outputs.manifest)} was written by a newer gpuready",
                "upgrade gpuready",
            )
        return msgspec.convert(content, Manifest)
    except (FileNotFoundError, ValueError, TypeError):
        return None


def own_files(outputs: Outputs) -> set[Path]:
    """Our outputs, which may lie inside a source folder and must not be read as sources."""
    paths = outputs.every if outputs.manifest.exists() else []
    paths += [outputs.rejected] if not paths and holds(outputs.rejected, Rejection) else []
    return {path.resolve() for path in paths}


def input_files(patterns: Iterable[str], root: Path, outputs: Outputs) -> list[Path]:
    """The files of those sources that are on this machine. The Hub is not asked."""
    project, ours = Project(root), own_files(outputs)
    sources = (open_source(project, name, ours) for name in patterns if not hub_name(name, root))
    return distinct_files(sources)


def distinct_files(sources: Iterable[Source]) -> list[Path]:
    return list({path.resolve(): path for source in sources for path in source.files}.values())


def hash_inputs(files: Iterable[Path], root: Path) -> dict[str, str]:
    return {from_root(path, root): hash_file(path) for path in files}
