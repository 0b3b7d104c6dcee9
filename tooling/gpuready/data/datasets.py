"""A dataset on the Hub or in a folder, by config, split and revision. No script of its is run."""

from __future__ import annotations

import contextlib
import glob
import itertools
import math
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpuready.base import textfile
from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write, fingerprint
from gpuready.base.suggestions import suggest
from gpuready.data.dataset_files import (
    CARD,
    BadSelection,
    DataFiles,
    Unsupported,
    choose_config,
    files_by_split,
)
from gpuready.data.readers import count_records, read_raw_records
from gpuready.data.record import Record
from gpuready.model import hub
from gpuready.project import Project

__all__ = ["BadSelection", "Dataset", "OverLimit", "Unsupported", "open_dataset"]

Reader = Callable[[Path], Iterator[Record]]

_BOUND = r"(-?\d[\d_]{0,18}%?)?"
_SLICE = re.compile(rf"\s*([\w.-]+)(?:\[{_BOUND}:{_BOUND}\])?\s*")


class OverLimit(UserError):
    """Reading on would download more than the caller allows."""


class _Folder:
    commit = None

    def __init__(self, path: Path):
        self._path, self.name = path, short_path(path)

    def glob(self, pattern: str) -> list[str]:
        if (self._path / pattern).is_file():
            return [pattern]
        found = glob.glob(pattern, root_dir=self._path, recursive=True)
        return sorted(Path(file).as_posix() for file in found if (self._path / file).is_file())

    def fetch(self, file: str) -> Path:
        return self._path / file

    def bytes_to_download(self, file: str) -> int:
        return 0


class _Listing(msgspec.Struct):
    commit: str
    sizes: dict[str, int]


class _Repository:
    def __init__(
        self, project: Project, name: str, revision: str | None, offline: bool, limit: float
    ):
        self.name, self._offline, self._allowed = name, offline, limit
        listing = self._list(project, revision)
        self.commit, self._sizes = listing.commit, listing.sizes

    def _list(self, project: Project, revision: str | None) -> _Listing:
        """The list is kept, since the client's cache cannot tell whether it has a whole split."""
        key = fingerprint(self.name, revision, hub.cache_folder())
        record, known = project.state_folder / "datasets" / f"{key}.json", None
        with contextlib.suppress(OSError, msgspec.DecodeError):
            known = msgspec.json.decode(record.read_bytes(), type=_Listing)
        if known and (self._offline or known.commit == revision):
            return known
        if self._offline:
            raise hub.NotFetched(self.name)
        try:
            listing = _Listing(*hub.list_dataset(self.name, revision))
        except hub.Unreachable:
            if known:
                return known
            raise
        atomic_write(project.state("datasets") / record.name, msgspec.json.encode(listing))
        return listing

    def glob(self, pattern: str) -> list[str]:
        from fsspec.utils import glob_translate

        if pattern in self._sizes:
            return [pattern]
        try:
            return sorted(filter(re.compile(glob_translate(pattern)).match, self._sizes))
        except ValueError as error:
            raise BadSelection("data_files", f"{pattern}: {error}", "correct it") from error

    def fetch(self, file: str) -> Path:
        if cached := hub.cached_dataset_file(self.name, self.commit, file):
            return cached
        if self._offline:
            raise hub.NotFetched(self.name)
        if self._sizes[file] > self._allowed:
            raise OverLimit(f"{file} of {self.name} is past the limit on downloads")
        self._allowed -= self._sizes[file]
        return hub.fetch_dataset_file(self.name, self.commit, file)

    def bytes_to_download(self, file: str) -> int:
        return 0 if hub.cached_dataset_file(self.name, self.commit, file) else self._sizes[file]


class _Slice(NamedTuple):
    files: Sequence[str]
    start: str | None  # a row or a percentage, which counts from the end if it is negative
    stop: str | None


@dataclass(frozen=True)
class Dataset:
    _store: _Folder | _Repository
    _slices: Sequence[_Slice]
    splits: list[str]  # all that the config has

    @property
    def commit(self) -> str | None:
        return self._store.commit

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(file for part in self._slices for file in part.files))

    @property
    def bytes_to_download(self) -> int:
        return sum(map(self._store.bytes_to_download, self.files))

    def download(self) -> list[Path]:
        return [self._store.fetch(file) for file in self.files]

    def label(self, path: Path) -> str:
        """What to call one of its files in a message."""
        if self.commit is None:
            return short_path(path)
        file = max((file for file in self.files if path.as_posix().endswith(f"/{file}")), key=len)
        return f"hf://datasets/{self._store.name}/{file}"

    def records(self, read: Reader = read_raw_records) -> Iterator[tuple[Path, Record]]:
        """A file is downloaded when it is reached, or when a slice needs the rows counted."""
        for files, start, stop in self._slices:
            total = 0
            if any(bound and not bound.replace("_", "").isdecimal() for bound in (start, stop)):
                total = sum(count_records(self._store.fetch(file), read) for file in files)
            found = ((path, row) for path in map(self._store.fetch, files) for row in read(path))
            yield from itertools.islice(found, _row_number(start, total), _row_number(stop, total))


def _row_number(bound: str | None, total: int) -> int | None:
    if bound is None:
        return None
    number = int(bound.rstrip("%").replace("_", ""))
    row = round(number * total / 100) if bound.endswith("%") else number
    return max(total + row, 0) if row < 0 else min(row, 2**62)


def open_dataset(
    project: Project,
    name: str | Path,
    *,
    config: str | None = None,
    split: str = "train",
    revision: str | None = None,
    data_files: DataFiles | None = None,
    data_dir: str | None = None,
    offline: bool = False,
    download_limit: float = math.inf,
) -> Dataset:
    """A Hub name, or the path of a folder or a file. The options are those of `load_dataset`."""
    store: _Folder | _Repository
    if isinstance(name, str):
        store = _Repository(project, name, revision, offline, download_limit)
    elif name.is_file():
        return _select(_Folder(name.parent), {"train": [name.name]}, split)
    elif name.is_dir():
        store = _Folder(name)
    else:
        raise hub.Missing(f"there is no {short_path(name)}", "correct the path")
    if data_files is None:
        entry = choose_config(store.name, _card(store), config)
        if data_dir is None:
            data_files, data_dir = entry.get("data_files"), entry.get("data_dir")
    if data_files is None and store.glob(f"{posixpath.basename(store.name)}.py"):
        raise Unsupported(
            f"{store.name} is built by a script, which gpuready does not run",
            "name its data files, or a copy of the dataset in Parquet",
        )
    folder = posixpath.normpath(data_dir) + "/" if data_dir else ""
    folder = folder.removeprefix("./")

    def within(pattern: str) -> list[str]:
        found = store.glob(posixpath.normpath(folder + pattern))
        return [file.removeprefix(folder) for file in found]

    splits = files_by_split(store.name, within, data_files)
    return _select(store, {s: [folder + f for f in files] for s, files in splits.items()}, split)


def _card(store: _Folder | _Repository) -> str:
    return textfile.read_text(store.fetch(CARD)) if store.glob(CARD) else ""


def _select(store: _Folder | _Repository, splits: dict[str, list[str]], split: str) -> Dataset:
    slices = []
    for term in "+".join(splits).split("+") if split == "all" else split.split("+"):
        if not (match := _SLICE.fullmatch(term)):
            fix = "write it as train, train[:1000], train[:10%] or train+test"
            raise BadSelection("split", f"{split!r:.60} does not name a split", fix)
        name, start, stop = match.groups()
        if name not in splits:
            raise BadSelection("split", f"{store.name} has no split {name}", suggest(name, splits))
        if not splits[name]:
            raise Unsupported(
                f"the {name} split of {store.name} has no Parquet, Arrow, JSON, CSV or text file",
                "unpack or convert its data, and name those files",
            )
        # One percent sign stands for both bounds.
        if "%" in term:
            start, stop = (bound and bound.rstrip("%") + "%" for bound in (start, stop))
        slices.append(_Slice(splits[name], start, stop))
    return Dataset(store, slices, list(splits))
