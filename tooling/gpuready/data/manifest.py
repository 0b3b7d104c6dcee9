"""The record of what `prepare` read and wrote, from which we tell whether that still holds."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.base.files import hash_file
from gpuready.data.readers import find_files
from gpuready.project import Project
from gpuready.recipe.schema import Data

MANIFEST_VERSION = 1


@dataclass(frozen=True)
class Outputs:
    train: Path
    eval: Path

    @classmethod
    def of(cls, project: Project, data: Data) -> Outputs:
        train = project.resolve(data.dataset_path)
        return cls(
            train,
            project.resolve(data.eval_path) if data.eval_path else train.with_name("eval.jsonl"),
        )

    @property
    def rejected(self) -> Path:
        return self.train.with_name("rejected.jsonl")

    @property
    def origins(self) -> Path:
        return self.train.with_name("origins.jsonl")

    @property
    def manifest(self) -> Path:
        return self.train.with_name("manifest.json")

    @property
    def every(self) -> list[Path]:
        """The manifest last, since it vouches for the others."""
        return [self.train, self.eval, self.rejected, self.origins, self.manifest]

    def hashes(self) -> dict[str, str | None]:
        files = {"train": self.train, "eval": self.eval}
        return {name: hash_file(path) if path.is_file() else None for name, path in files.items()}


class Flags(msgspec.Struct, frozen=True, kw_only=True):
    """What the command line added to the recipe. Paths are from the project's root."""

    sources: tuple[str, ...] = ()
    columns: dict[str, str] = {}
    include_ingested: bool = False
    include_synthetic: bool = False

    def arguments(self, project: Project) -> list[str]:
        words = [
            word
            for source in self.sources
            for word in ("--source", short_path(project.resolve(source)))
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


def input_files(patterns: Iterable[str], root: Path, outputs: Outputs) -> list[Path]:
    """Never our own outputs, which may lie inside a source folder."""
    ours = {path.resolve() for path in outputs.every} if outputs.manifest.exists() else set()
    found = {path.resolve(): path for pattern in patterns for path in find_files(pattern, root)}
    return [path for real, path in found.items() if real not in ours]


def hash_inputs(files: Iterable[Path], root: Path) -> dict[str, str]:
    return {from_root(path, root): hash_file(path) for path in files}


def from_root(path: Path, root: Path) -> str:
    """Relative where it can be, so that a project can be moved."""
    path = Path(os.path.normpath(path))
    return str(path.relative_to(root) if path.is_relative_to(root) else path)
