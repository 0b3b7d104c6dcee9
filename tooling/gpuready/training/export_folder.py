"""Where an export goes, and the record by which we know our own files there from the user's."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpuready.base.commands import short_path
from gpuready.base.console import say
from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write, hash_file, numbered_folder
from gpuready.base.system import flush_file, uninterrupted

EXPORT_VERSION = 1
_RECORD, _PARTIAL, _CONFIG = "export.json", ".gpuready-partial", "config.json"
# transformers prefers these to the shards and to the template in tokenizer_config.json.
_OVERRIDING = ("model.safetensors", "chat_template.jinja")


class Record(msgspec.Struct, frozen=True, kw_only=True):
    version: int
    base: str
    adapter: str | None
    files: list[str]
    # By path from the folder, so a GGUF file beside it is `../NAME.gguf`. Older records have none.
    sha256: dict[str, str] | None = None
    source: str | None = None  # a hash of the base, the adapter and the prompt format


@dataclass(frozen=True)
class Destination:
    folder: Path
    gguf: Path | None = None  # a place for the GGUF file beside the folder

    @classmethod
    def of(cls, out: Path) -> Destination:
        return cls(out.with_suffix(""), out) if out.suffix == ".gguf" else cls(out)

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder on the export's own disk. What a killed export left in it is removed."""
        partial, existed = self.folder / _PARTIAL, os.path.lexists(self.folder)
        if existed and not self._record() and not self._is_empty():
            raise UserError(
                f"{short_path(self.folder)} holds files that we did not write",
                "name another place with --out",
            )
        shutil.rmtree(partial, ignore_errors=True)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            partial.mkdir()
            yield partial
        except OSError as error:
            if error.filename and Path(error.filename).is_relative_to(partial):
                error.filename = str(self.folder / Path(error.filename).relative_to(partial))
            raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            if not existed:
                with contextlib.suppress(OSError):
                    self.folder.rmdir()

    def require_free(self, staged: Path, to_come: Iterable[str] = ()) -> None:
        """Raise if the export would overwrite a file of the user's, or be hidden by one."""
        record = self._record()
        names = sorted({*_files_in(staged), *to_come, *_OVERRIDING})
        for key, path in dict(map(self._place, names)).items():
            if os.path.lexists(path) and not self._is_ours(key, path, record):
                if path in self._unproven(record):
                    continue
                if path.is_file() and _same(path, staged / key):
                    continue
                edited = record and key in (record.sha256 or ())
                why = "has changed since we wrote it" if edited else "is not a file that we wrote"
                raise UserError(
                    f"{short_path(path)} {why}, so nothing was exported",
                    "move that file away, or name another place with --out",
                )

    def publish(self, staged: Path, *, base: str, adapter: Path | None, source: str) -> None:
        """Only our own files are touched. Whenever this stops, the record covers all of ours that
        are there, and a folder that is not whole has no config.json and so does not load."""
        self.require_free(staged)
        names = sorted(_files_in(staged), key=lambda name: name == _CONFIG)
        hashes = {self._place(name)[0]: _synced_hash(staged / name) for name in names}
        earlier = self._record()
        written = (earlier and earlier.sha256) or {}
        quants = {k: v for k, v in written.items() if k.endswith(".gguf") and k not in hashes}
        quants = {key: value for key, value in quants.items() if (self.folder / key).exists()}
        kept = quants if earlier and _is_same_model(earlier, source, hashes) else {}
        record = Record(
            version=EXPORT_VERSION,
            base=base,
            adapter=str(adapter) if adapter else None,
            files=sorted({*names, *(key for key in kept if "/" not in key)}),
            sha256=hashes | kept,
            source=source,
        )
        outdated = self._outdated(earlier, kept)
        with uninterrupted():
            if unproven := self._unproven(earlier):
                aside = numbered_folder(self.folder.with_name(f"{self.folder.name}-previous"))
                for path in (*unproven, self.folder / _RECORD):
                    shutil.move(path, aside)
                say(f"The earlier export, by an older gpuready, is now in {short_path(aside)}.")
            for path in outdated:
                path.unlink()
            atomic_write(self.folder / _RECORD, msgspec.json.format(msgspec.json.encode(record)))
            for name in names:
                place = self._place(name)[1]
                place.parent.mkdir(exist_ok=True)
                shutil.move(staged / name, place)
        for key in sorted(quants.keys() - kept.keys()):
            path = self.folder.parent / key[3:] if key.startswith("../") else self.folder / key
            if path.exists():
                say(f"warning: {short_path(path)} is of the earlier model, and not of this one")
            else:
                say(f"Removed {short_path(path)}, which was of the earlier model.")

    def is_taken(self, name: str) -> bool:
        """By a file that the user made or edited."""
        key, path = self._place(name)
        return os.path.lexists(path) and not self._is_ours(key, path, self._record())

    def path_of(self, name: str) -> Path:
        return self._place(name)[1]

    def _place(self, name: str) -> tuple[str, Path]:
        """A staged file's key in the record, and where it goes."""
        if self.gguf and name.endswith(".gguf"):
            return f"../{self.gguf.name}", self.gguf
        return name, self.folder / name

    def _outdated(self, record: Record | None, kept: Container[str]) -> list[Path]:
        listed = set(record.files if record else ()) & set(_files_in(self.folder))
        places = {name: self.folder / name for name in sorted(listed, key=lambda n: n != _CONFIG)}
        places |= [self._place(self.gguf.name)] if self.gguf else []
        return [p for key, p in places.items() if key not in kept and self._is_ours(key, p, record)]

    def _unproven(self, record: Record | None) -> list[Path]:
        """A record without hashes cannot show that the user has not edited these."""
        if record is None or record.sha256 is not None:
            return []
        return [self.folder / name for name in _files_in(self.folder) if name in record.files]

    def _is_ours(self, key: str, path: Path, record: Record | None) -> bool:
        if record is None or path.is_symlink() or not path.is_file():
            return False
        hashes = record.sha256 or {}
        return key in hashes and hash_file(path) == hashes[key]

    def _record(self) -> Record | None:
        """None if there is none, or if that file is someone else's."""
        file = self.folder / _RECORD
        try:
            record = msgspec.json.decode(file.read_bytes(), type=Record)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
            return None
        if record.version > EXPORT_VERSION:
            raise UserError(
                f"{short_path(file)} was written by a newer gpuready", "upgrade gpuready"
            )
        return record

    def _is_empty(self) -> bool:
        return self.folder.is_dir() and set(os.listdir(self.folder)) <= {_PARTIAL}


def _is_same_model(earlier: Record, source: str, hashes: dict[str, str]) -> bool:
    """Older records have no source. Then the files that a GGUF file is made from must be equal."""
    if earlier.source:
        return earlier.source == source
    inputs = [key for key in hashes if not key.endswith((".gguf", "Modelfile"))]
    return all((earlier.sha256 or {}).get(key) == hashes[key] for key in inputs)


def _files_in(folder: Path) -> list[str]:
    """An export is two levels deep at most."""
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    return [path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)]


def _same(path: Path, staged: Path) -> bool:
    return staged.is_file() and hash_file(path) == hash_file(staged)


def _synced_hash(path: Path) -> str:
    flush_file(path)
    return hash_file(path)
