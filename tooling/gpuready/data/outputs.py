"""The files that `prepare` writes, and how to tell that it wrote them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpuready.base.files import hash_file
from gpuready.project import Project
from gpuready.recipe.schema import Data


class Rejection(msgspec.Struct, forbid_unknown_fields=True):
    file: str
    line: int
    reason: str
    record: str


class Origin(msgspec.Struct, forbid_unknown_fields=True):
    split: str
    row: int
    file: str
    line: int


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

    def foreign_reports(self) -> list[Path]:
        """The manifest has no hash of these two, so each line must be one that we would write."""
        kinds = {self.rejected: Rejection, self.origins: Origin}
        return [path for path, kind in kinds.items() if path.exists() and not holds(path, kind)]


def holds(path: Path, kind: type) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            for line in iter(lambda: file.readline(1 << 20), b""):
                msgspec.json.decode(line, type=kind)
    except ValueError:
        return False
    return True
