"""A source's rows as `datasets` would hand them to the trainer, within stated limits."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuready.base.console import size
from gpuready.base.files import hash_file
from gpuready.data import datasets
from gpuready.data.dataset_files import BUILDERS
from gpuready.data.read_table import read_raw_table
from gpuready.data.readers import read_raw_records, read_records, require_utf8, suffix_of
from gpuready.data.record import BadFile, Record, Row
from gpuready.data.rows.faults import Fault, Offline, Unchecked
from gpuready.data.rows.fields import column, listed, wrong_kind
from gpuready.data.rows.format import to_json
from gpuready.data.rows.sources import RawRow, Reader
from gpuready.findings import Place
from gpuready.model import hub
from gpuready.plan.run_plan import Setting
from gpuready.project import Project

MOST_ROWS = 500_000
MOST_STREAMED_ROWS = 10_000
MOST_TEXT = 256 * 2**20
MOST_DOWNLOAD = 2**30
_FIRST_CHUNK = 10 * 2**20  # of JSON lines, from which `datasets` takes the columns


@dataclass(frozen=True, kw_only=True)
class Location:
    """The arguments of `load_dataset`."""

    path: str | Path  # a Hub name, or a file or folder
    config: str | None = None
    revision: str | None = None
    data_files: Any = None
    data_dir: str | None = None
    builder: str | None = None  # how the files are parsed, if their names do not decide


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which of a dataset's rows and columns the trainer takes."""

    split: Setting[str]
    keys: Mapping[str, str] = field(default_factory=dict)  # the user's, by a Location's fields
    is_streamed: bool = False
    skip: int = 0
    most_rows: int | None = None
    columns: Setting[list[str]] | None = None  # the only ones that are kept


class DatasetReader(Reader):
    def __init__(
        self, project: Project, name: Setting[str], at: Location, take: Selection, *, offline: bool
    ):
        self.name, self._location, self._take = name, at, take
        self._reading = Path()
        with self._translated():
            self.dataset = datasets.open_dataset(
                project,
                at.path,
                config=at.config,
                split=take.split.value,
                revision=at.revision,
                data_files=at.data_files,
                data_dir=at.data_dir,
                offline=offline,
                download_limit=MOST_DOWNLOAD,
            )
            # Such a slice needs every row counted before the first is read.
            if re.search(r"%|[\[:]-", take.split.value) and self.bytes_to_download > MOST_DOWNLOAD:
                raise datasets.OverLimit(name.value)

    @property
    def bytes_to_download(self) -> int:  # type: ignore[override]
        return self.dataset.bytes_to_download

    def fingerprint(self) -> object:
        if self.bytes_to_download:
            return None
        with self._translated():
            files = self.dataset.download()
            if sum(file.stat().st_size for file in files) > MOST_DOWNLOAD:
                return None  # most of it is past the limits, and would be read only for this
            return [(self.dataset.label(file), hash_file(file)) for file in files]

    def rows(self) -> Iterator[RawRow]:
        take, text = self._take, 0
        limit = MOST_STREAMED_ROWS if take.is_streamed else MOST_ROWS
        records = itertools.islice(self._records(), take.skip, None)
        for count, (_, label, record) in enumerate(itertools.islice(records, take.most_rows)):
            if count == limit or text > MOST_TEXT:
                raise Unchecked(f"only its first {count:,} rows were read, which is the limit")
            text += (length := len(to_json(record.value)))
            try:
                row = self._row(record)
            except Fault as fault:
                yield RawRow(label, record.line, {}, fault=fault)
            else:
                yield RawRow(label, record.line, row, length)

    def _row(self, record: Record) -> Row:
        if record.error:
            raise Fault("data.syntax", record.error, "correct those lines")
        if not isinstance(record.value, dict):
            raise wrong_kind("the row", record.value, "an object")
        row = self._columns | record.value
        if len(row) > len(self._columns) and not self._take.is_streamed:
            late = listed(name for name in row if name not in self._columns)
            reason = f"the column {late} is new, and the start of the first file fixes the columns"
            raise Fault("data.bad-field", reason, "give it a value in the first row, or remove it")
        if kept := self._take.columns:
            return {name: column(row, kept.to(name)) for name in kept.value}
        return row

    @functools.cached_property
    def _columns(self) -> Row:
        """A row that lacks one of them gets null there."""
        names: Row = {}
        text, first = 0, None
        for path, _, record in self._records():
            if path != (first := first or path):
                break
            if isinstance(record.value, dict):
                names |= dict.fromkeys(record.value)
            text += len(to_json(record.value))
            whole = path.suffix == ".json"  # a list is parsed in one piece
            if (names and not _is_json(path)) or text > (MOST_TEXT if whole else _FIRST_CHUNK):
                break
        return names

    def _records(self) -> Iterator[tuple[Path, str, Record]]:
        last, label = None, ""
        with self._translated():
            for path, record in self.dataset.records(self._read):
                if path != last:
                    last, label = path, self.dataset.label(path)
                yield path, label, record

    def _read(self, path: Path) -> Iterator[Record]:
        self._reading = path
        require_utf8(path)
        builder, named = self._location.builder, BUILDERS.get(suffix_of(path))
        if builder == "csv" and path.suffix == ".tsv":  # which is then split at commas
            return read_raw_table(path, ",")
        if builder in (None, named):
            return read_raw_records(path)
        if builder == "json" and named in (None, "text"):
            return read_records(path)
        if builder == "json" or named in ("parquet", "arrow"):
            fix = f"set {self._take.keys.get('builder', self.name.key)} to {named}"
            fix = "save it as CSV or JSON lines" if path.suffix == ".tsv" else fix
            reason = f"{self.dataset.label(path)} would be parsed as {builder}"
            raise Fault("data.syntax", reason, fix, self.name.where)
        raise Unchecked(f"it is parsed as {builder}, which its name does not suggest")

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        take, where = self._take, self.name.where
        try:
            yield
        except datasets.OverLimit:
            limit = size(MOST_DOWNLOAD)
            raise Unchecked(f"reading on would download more than the limit of {limit}") from None
        except hub.NotFetched:
            fix = "run the preflight without --quick"
            raise Offline("it is in no local cache, and --quick uses no network", fix) from None
        except (hub.Unreachable, datasets.Unsupported) as error:
            raise Unchecked(error.message, error.fix) from None
        except datasets.BadSelection as error:
            key = take.split.key if error.key == "split" else take.keys.get(error.key)
            fix = f"{key}: {error.fix}" if key else str(error.fix)
            where = take.split.where if error.key == "split" else where
            raise Fault("data.missing", error.message, fix, where) from None
        except hub.HubError as error:
            raise Fault("data.missing", error.message, str(error.fix), where) from None
        except BadFile as error:
            place = Place.of(self._reading, error.line)
            raise Fault("data.syntax", error.reason, str(error.fix), (place,)) from None
        except OSError as error:
            reason = f"{error.filename} cannot be read: {error.strerror}"
            raise Fault("data.missing", reason, "make it readable", where) from None


@functools.lru_cache(maxsize=16)
def _is_json(path: Path) -> bool:
    return BUILDERS.get(suffix_of(path), "json") == "json"
