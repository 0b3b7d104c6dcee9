"""From a source as the user names it to its files: a file, a folder, a glob or a dataset."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gpuready.base.errors import UserError
from gpuready.base.suggestions import suggest
from gpuready.data.formats import Columns
from gpuready.data.readers import SUFFIXES, TEXT_SUFFIXES, is_plain_text, read_records, suffix_of
from gpuready.data.record import Record
from gpuready.project import Project

if TYPE_CHECKING:
    from gpuready.data.datasets import Dataset

HUB_PREFIX = "hf://datasets/"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_WITH_OPTIONS = re.compile(r"(.+?)((?: +\w+=\S+)+) *")
_OPTIONS = ("config", "split", "revision", "files")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


@dataclass
class Source:
    name: str  # as it was written
    files: list[Path] = field(default_factory=list)  # those on this disk, outside the Hub's cache
    skipped: dict[Path, str] = field(default_factory=dict)  # each with the reason
    dataset: Dataset | None = None

    def records(self, columns: Columns) -> Iterator[tuple[Path, Record]]:
        if self.dataset:
            return self.dataset.records(partial(read_records, columns=columns))
        return ((path, record) for path in self.files for record in read_records(path, columns))


def hub_name(source: str, folder: Path) -> str | None:
    """The dataset that it names. What could be a mistyped path is never sent to the Hub."""
    name = _parse(source, folder)[0]
    if name.startswith(HUB_PREFIX):
        return name.removeprefix(HUB_PREFIX)
    is_path = os.path.lexists(folder / name.partition("/")[0])
    is_file = suffix_of(name) in (*SUFFIXES, *TEXT_SUFFIXES, *_WORKBOOKS)
    return name if _HUB_NAME.fullmatch(name) and not is_path and not is_file else None


def portable(source: str, folder: Path, root: Path) -> str:
    """A source that was typed in `folder`, as the recipe would name it."""
    if not hub_name(source, folder):
        return from_root(folder / Path(source).expanduser(), root)
    return source if hub_name(source, root) else HUB_PREFIX + source


def from_root(path: Path, root: Path) -> str:
    """Relative where it can be, so that a project can be moved, to another system too."""
    path = Path(os.path.normpath(path))
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def open_source(project: Project, source: str, exclude: Iterable[Path] = ()) -> Source:
    """`exclude` holds resolved paths. A Hub dataset is listed here, and fetched as it is read."""
    name, options = _parse(source, project.root)
    remote = hub_name(source, project.root)
    if not remote and not (options and project.resolve(name).exists()):
        return _find_files(source, project.root, set(exclude))
    from gpuready.data.datasets import BadSelection, open_dataset

    if unknown := [key for key in options if key not in _OPTIONS]:
        raise UserError(
            f"{source}: a dataset has no option {unknown[0]}", suggest(unknown[0], _OPTIONS)
        )
    try:
        dataset = open_dataset(
            project,
            remote or project.resolve(name),
            config=options.get("config"),
            split=options.get("split", "train"),
            revision=options.get("revision"),
            data_files=options.get("files"),
        )
    except BadSelection as error:
        example = f"{name} {error.key.removeprefix('data_')}=NAME"
        raise UserError(error.message, f'write the source as "{example}"; {error.fix}') from error
    return Source(source, [] if remote else dataset.download(), dataset=dataset)


def require_data(source: Source) -> None:
    if source.files or source.dataset:
        return
    fix = (
        f"correct the path, or name a Hub dataset as owner/name; in a folder we read"
        f" {', '.join((*SUFFIXES, *TEXT_SUFFIXES))}, gzipped or not"
    )
    why = "".join(f"; {path.name} is {reason}" for path, reason in [*source.skipped.items()][:3])
    raise UserError(f"no data file matches {source.name}{why}", fix)


def _parse(source: str, folder: Path) -> tuple[str, dict[str, str]]:
    match = _WITH_OPTIONS.fullmatch(source)
    if not match or os.path.lexists(folder / Path(source).expanduser()):
        return source, {}
    return match[1], {
        key: value for word in match[2].split() for key, _, value in [word.partition("=")]
    }


def _find_files(pattern: str, root: Path, exclude: set[Path]) -> Source:
    source, expanded = Source(pattern), Path(pattern).expanduser()
    named = os.path.lexists(root / expanded)
    matches = [str(expanded)] if named else glob.glob(str(expanded), root_dir=root, recursive=True)
    files: set[Path] = set()
    visited: set[str] = set()
    for match in sorted(root / match for match in matches):
        in_folder = os.path.isdir(match)
        for path in _walk(match, visited) if in_folder else [match]:
            if reason := _why_skipped(path, in_folder=in_folder, named=named):
                source.skipped[path] = reason
            elif path.resolve() not in exclude:
                files.add(path)
    source.files = list({path.resolve(): path for path in sorted(files)}.values())
    # Beside other data, a README or a licence is no corpus.
    texts = {path for path in source.files if suffix_of(path) in TEXT_SUFFIXES}
    if len(texts) < len(source.files):
        found = {root / match for match in matches}
        notes = {path for path in texts if path not in found or is_plain_text(path, Columns())}
        source.skipped |= dict.fromkeys(
            notes, "text beside other data, which is read only if named"
        )
        source.files = [path for path in source.files if path not in notes]
    source.skipped = {p: why for p, why in sorted(source.skipped.items()) if p not in source.files}
    return source


def _walk(folder: Path, visited: set[str]) -> Iterator[Path]:
    """Links are followed, each folder once. A folder that cannot be listed is an error."""
    if (real := os.path.realpath(folder)) in visited:
        return
    visited.add(real)
    for path in sorted(folder.iterdir()):
        if not path.name.startswith("."):
            yield from _walk(path, visited) if os.path.isdir(path) else [path]


def _why_skipped(path: Path, *, in_folder: bool, named: bool) -> str | None:
    if not os.path.isfile(path):
        return "not a regular file" if os.path.exists(path) else "a link to nothing"
    if suffix_of(path) in _WORKBOOKS and (in_folder or not named):
        return "a workbook; save its sheet as CSV UTF-8"
    if in_folder and suffix_of(path) not in (*SUFFIXES, *TEXT_SUFFIXES):
        return "not a kind of file that we read"
    return None
