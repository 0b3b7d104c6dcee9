"""A dataset that a config names: where it is, and how its rows are taken."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuready.base.commands import short_path
from gpuready.data.record import Row
from gpuready.data.rows.faults import Fault, Unchecked
from gpuready.data.rows.format import Format
from gpuready.plan.run_plan import Setting
from gpuready.trainers.config_file import ConfigFile

BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow|txt)(\.gz)?$")


@dataclass(frozen=True, kw_only=True)
class Location:
    """The arguments of `load_dataset`."""

    path: str | Path  # a Hub name, or a file or folder
    config: str | None = None
    revision: str | None = None
    data_files: Any = None
    data_dir: str | None = None
    builder: str | None = None  # how the files are parsed, if their names do not decide


@dataclass(frozen=True, kw_only=True, eq=False)
class DataSource:
    name: Setting[str]
    # Raises a Fault or Unchecked. It is called only when the data is wanted.
    locate: Callable[[], Location]
    # From the first row, or None if there is none to see. May raise as `locate` does.
    choose_format: Callable[[Row | None], Format]
    split: Setting[str]
    keys: Mapping[str, str] = field(default_factory=dict)  # the user's, by a Location's fields
    is_eval: bool = False
    is_streamed: bool = False
    skip: int = 0
    most_rows: int | None = None
    share: float | None = None  # of a mixture that ends when one of its datasets does
    columns: Setting[list[str]] | None = None  # the only ones that are kept
    entry: Any = None  # as the config has it


def locate(file: ConfigFile, name: Setting[str], **options: Any) -> Location:
    """A builder's name with its files, else a local path, else a Hub name."""
    files = options.get("data_files")
    if "://" in f"{name.value}{files}":
        raise Unchecked(f"{name.key} is in a bucket or at a URL, which is not fetched")
    if name.value in BUILDERS and not file.resolve(name.value).exists():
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
