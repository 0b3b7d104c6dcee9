"""The datasets that another trainer's config names, which it opens with `datasets`."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from gpuready.base.commands import short_path
from gpuready.data.dataset_files import BUILDERS
from gpuready.data.record import Row
from gpuready.data.rows.faults import Fault, Unchecked
from gpuready.data.rows.format import Format
from gpuready.data.rows.reader import DatasetReader, Location, Selection
from gpuready.data.rows.rules import RowRules
from gpuready.data.rows.sources import DataSource, Reader
from gpuready.findings import Finding, Place, failed, warned
from gpuready.plan.run_plan import Method, Setting
from gpuready.project import Project
from gpuready.trainers.config_file import ConfigFile
from gpuready.trainers.source import Source

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow|txt)(\.gz)?$")


class ConfigRows(RowRules):
    release: ClassVar[str]  # the one whose names of templates and types we list

    def __init__(
        self,
        project: Project,
        file: ConfigFile,
        method: Method,
        installed: Source | None,
        *,
        guessed: bool,
        offline: bool,
    ):
        """Reads every key that it understands, and opens no data."""
        super().__init__()
        self.file, self.method, self.installed = file, method, installed
        self.guessed = guessed  # the method, since the config does not say
        self._project, self._offline = project, offline
        self.read_keys()

    @abstractmethod
    def read_keys(self) -> None: ...

    def fingerprint(self) -> object:
        # The findings that are kept name the file's lines.
        config = (self.file.path, repr(self.file.document), Path.cwd())
        return self.title, self.method, self.guessed, config

    def add(
        self,
        name: Setting[str],
        locate: Callable[[], Location],
        take: Selection,
        choose_format: Callable[[Row | None], Format],
        **more: Any,
    ) -> None:
        def read() -> Reader:
            return DatasetReader(self._project, name, locate(), take, offline=self._offline)

        self.sources.append(DataSource(name=name, open=read, choose_format=choose_format, **more))

    def add_unread(self, name: Setting[str], why: Fault | Unchecked, is_eval: bool = False) -> None:
        def fail(*_: Any) -> NoReturn:
            raise why

        self.sources.append(DataSource(name=name, open=fail, choose_format=fail, is_eval=is_eval))

    def refuse(self, key: str, detail: str, fix: str) -> None:
        self.faults.append(self.file.fault(key, detail, fix))

    def refuse_name(self, name: Setting[Any], what: str, fix: str) -> None:
        """Without an installed trainer it is only a warning, since another release may have it."""
        version = self.installed.version if self.installed else self.release
        detail = f"{name.key} is {name.value}, and {self.title} {version} has no such {what}"
        report = failed if self.installed else warned
        self.faults.append(report("config.bad-value", detail, fix, name.where))

    def hold_out(self, size: Setting[float], seed_fix: str | None = None) -> None:
        """`seed_fix` is given if the trainer would draw these rows with no seed."""
        self.held_out = size.value
        if size.value and seed_fix:
            self.faults.append(unseeded_split(size.key, seed_fix, size.where))
        if size.value == 1:
            fix = "use a share below 1, such as 0.05, or a number of rows from 2"
            self.refuse(size.key, f"{size.key} is 1, which is taken as all of the rows", fix)


def unseeded_split(splitter: str, fix: str, where: tuple[Place, ...]) -> Finding:
    detail = (
        f"{splitter} holds out other rows at each start, so `evaluate` cannot find them, and a"
        " resumed run may train on them"
    )
    return warned("data.unseeded-split", detail, fix, where)


def locate(file: ConfigFile, name: Setting[str], **options: Any) -> Location:
    """A builder's name with its files, else a local path, else a Hub name."""
    files = options.get("data_files")
    if "://" in f"{name.value}{files}":
        raise Unchecked(f"{name.key} is in a bucket or at a URL, which is not fetched")
    if name.value in BUILDERS.values() and not file.resolve(name.value).exists():
        folder = file.resolve(options.pop("data_dir", None) or ".")
        return Location(path=folder, data_files=files, builder=name.value)
    if (path := file.resolve(name.value)).exists():
        return Location(path=path, **options)
    if _HUB_NAME.fullmatch(name.value) and not _DATA_FILE.search(name.value):
        return Location(path=name.value, **options)
    raise missing(file, name, name.value)


def missing(file: ConfigFile, name: Setting[Any], path: str) -> Fault:
    fix = f"correct {name.key}; a relative path starts at the folder that the trainer is run from"
    for folder in file.path.absolute().parents[:3]:
        if (folder / path).exists():
            fix = f"run gpuready and the trainer from {short_path(folder)}"
            break
    within = "" if Path(path).is_absolute() else f" in {Path.cwd()}"
    return Fault("data.missing", f"there is no {path}{within}", fix, name.where)
