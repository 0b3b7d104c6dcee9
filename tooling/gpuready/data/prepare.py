"""From source files to a train set and an eval set, with every record accounted for."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

import msgspec

from gpuready.base.commands import short_path
from gpuready.base.console import plural, printable, progress
from gpuready.base.errors import UserError
from gpuready.base.files import atomic_open, hash_file, locked, replacing_together
from gpuready.data.conversation import row_digest
from gpuready.data.formats import Columns, UnknownLayout
from gpuready.data.manifest import (
    Counts,
    Flags,
    Manifest,
    Settings,
    distinct_files,
    hash_inputs,
    own_files,
    read_manifest,
)
from gpuready.data.outputs import Outputs, Rejection
from gpuready.data.ownership import clear_killed_run, refuse_to_lose_work
from gpuready.data.readers import is_plain_text, read_records
from gpuready.data.record import BadFile, BadRow, Record, Row
from gpuready.data.sources import Source, from_root, open_source, require_data
from gpuready.data.split import Splitter
from gpuready.data.unsupported import PreferencePair
from gpuready.plan.folder import RunFolder
from gpuready.project import Project
from gpuready.recipe.schema import Data

_EXCERPT = 2000  # of a rejected record; its file and line lead to the rest
_MOST_NAMED = 20
_UNREADABLE_AFTER = 100  # records of the wrong kind at a file's start, and none of the right one
_encode = msgspec.json.Encoder(enc_hook=str).encode


@dataclass(frozen=True)
class Prepared:
    counts: Counts
    outputs: Outputs
    ignored_fields: list[str]
    skipped_files: dict[str, str]  # each with the reason
    datasets: dict[str, str]
    unchanged: bool = False
    outdated: bool = False  # an earlier release made other rows of the same sources

    def describe(self) -> str:
        c = self.counts
        text = (
            f"{plural(c.read, 'record')} read = {c.train:,} train + {c.eval:,} eval"
            f" + {plural(c.duplicates, 'duplicate')} + {c.rejected:,} rejected"
        )
        lines = [f"Sources and settings are unchanged: {text}" if self.unchanged else text]
        lines += [f"From {name}, at commit {commit}" for name, commit in self.datasets.items()]
        if self.ignored_fields:
            lines.append(f"Ignored fields: {', '.join(self.ignored_fields)}")
        skipped = [f"Skipped {name}: {reason}" for name, reason in self.skipped_files.items()]
        lines += skipped[:_MOST_NAMED]
        if more := len(skipped[_MOST_NAMED:]):
            lines.append(f"Skipped {more:,} more, which --json names")
        if self.outdated:
            lines.append(
                "An earlier gpuready wrote these files, and some records now give other rows."
                " They are kept until the unfinished run on them ends, or you pass --force."
            )
        if not self.unchanged:
            see = f"; see {self.outputs.rejected.name}" if c.rejected else ""
            lines.append(
                f"Wrote {short_path(self.outputs.train)} and {self.outputs.eval.name}{see}"
            )
        return printable("\n".join(lines))

    def to_json(self) -> dict[str, Any]:
        return {
            **msgspec.structs.asdict(self.counts),
            "unchanged": self.unchanged,
            "train_path": self.outputs.train,
            "eval_path": self.outputs.eval,
            "ignored_fields": self.ignored_fields,
            "skipped_files": list(self.skipped_files),
            "datasets": self.datasets,
            "outdated": self.outdated,
        }


def prepare(
    project: Project,
    flags: Flags,
    *,
    out: Path | None = None,
    max_rejected: float | None = None,
    again: bool = False,
    overwrite: bool = False,
) -> Prepared:
    """`again` prepares even if nothing has changed; `overwrite` replaces others' files too."""
    data = project.recipe.data if project.recipe else Data()
    outputs = Outputs(out / "train.jsonl", out / "eval.jsonl") if out else Outputs.of(project, data)
    settings = Settings.of(data, flags)
    limit = data.max_rejected if max_rejected is None else max_rejected
    if not settings.patterns:
        raise UserError(
            "there is nothing to prepare", "pass --source FILE, or set data.sources in the recipe"
        )
    if len({path.resolve() for path in outputs.every}) < len(outputs.every):
        raise UserError(
            "two of the output files have the same path",
            "correct data.dataset_path or data.eval_path",
        )
    with locked(project.state("locks") / "prepare", "preparing the data"):
        clear_killed_run(outputs)
        sources = [_open(project, name, outputs) for name in dict.fromkeys(settings.patterns)]
        previous = read_manifest(outputs)
        # What the previous manifest is, if nothing has changed.
        manifest = Manifest(
            flags=flags,
            settings=settings,
            inputs=hash_inputs(distinct_files(sources), project.root),
            datasets={s.name: s.dataset.commit for s in sources if s.dataset and s.dataset.commit},
            outputs=outputs.hashes(),
            counts=previous.counts if previous else Counts(),
            ignored_fields=previous.ignored_fields if previous else None,
        )
        counts, ignored = manifest.counts, manifest.ignored_fields
        skipped = _skipped_files(project, sources, manifest)
        result = Prepared(counts, outputs, ignored or [], skipped, manifest.datasets)
        if manifest == previous and not again and counts.rejected <= limit * counts.read:
            outdated = is_outdated(project, manifest, outputs)
            if not outdated or has_unfinished_run(project):
                return replace(result, unchanged=True, outdated=outdated)
        if not overwrite:
            refuse_to_lose_work(outputs, previous, manifest.outputs)
        with _Conversion(project, settings, outputs) as run:
            run.read(sources)
            run.enforce(limit)
            run.write(manifest)
        return replace(result, counts=run.counts, ignored_fields=run.ignored_fields)


def is_outdated(project: Project, manifest: Manifest, outputs: Outputs) -> bool:
    """Whether the first release wrote these files, and read the same sources wrongly."""
    if manifest.ignored_fields is not None:
        return False
    sources = [_open(project, name, outputs) for name in dict.fromkeys(manifest.settings.patterns)]
    with _Conversion(project, manifest.settings, outputs) as run:
        return not run.gives_the_same_rows(sources)


def has_unfinished_run(project: Project) -> bool:
    """It can be resumed only on the rows that it began with."""
    recipe = project.recipe
    return bool(recipe and RunFolder(project.resolve(recipe.training.output_dir)).unfinished_step())


def _skipped_files(project: Project, sources: list[Source], manifest: Manifest) -> dict[str, str]:
    """One source may name what another skips."""
    found = {from_root(p, project.root): why for s in sources for p, why in s.skipped.items()}
    return {name: why for name, why in found.items() if name not in manifest.inputs}


def _open(project: Project, name: str, outputs: Outputs) -> Source:
    ours = {path.resolve() for path in outputs.every}
    source = open_source(project, name, own_files(outputs))
    reads_output = ours.intersection(path.resolve() for path in source.files)
    if reads_output or (
        not source.files and not source.dataset and open_source(project, name).files
    ):
        raise UserError(
            f"{name} is where the output goes",
            "write it elsewhere, with --out or data.dataset_path",
        )
    require_data(source)
    return source


class _Conversion(contextlib.ExitStack):
    """Two passes, since the split needs every row first. Between them the rows wait on disk."""

    def __init__(self, project: Project, settings: Settings, outputs: Outputs):
        super().__init__()
        self.counts = Counts()
        self._root, self._settings, self._outputs = project.root, settings, outputs
        self._splitter = Splitter(settings.eval_split, settings.seed)
        self._columns, self._text_columns = Columns(settings.columns), Columns()
        self._seen: set[int] = set()
        self._first_rejection: tuple[str, BadRow] | None = None
        outputs.train.parent.mkdir(parents=True, exist_ok=True)
        self._rows, self._origins, self._rejected = (
            self.enter_context(tempfile.TemporaryFile(dir=outputs.train.parent))  # noqa: SIM115
            for _ in range(3)
        )

    @property
    def ignored_fields(self) -> list[str]:
        return sorted(map(printable, self._columns.ignored))

    def read(self, sources: list[Source]) -> None:
        done: set[Path] = set()
        with progress("Reading", unit="records") as bar:
            for source in sources:
                label = {} if source.name in self._settings.sources else {"synthetic": True}
                unread = replace(source, files=[f for f in source.files if f.resolve() not in done])
                done.update(path.resolve() for path in source.files if not source.dataset)
                for path, group in itertools.groupby(unread.records(self._columns), itemgetter(0)):
                    remote = source.dataset and source.dataset.commit and source.dataset.label(path)
                    name = remote or from_root(path, self._root)
                    shown = remote or short_path(path)
                    for line, row in self._convert(path, name, shown, map(itemgetter(1), group)):
                        bar.update()
                        self._add(row | label, name, line)

    def gives_the_same_rows(self, sources: list[Source]) -> bool:
        try:
            self.read(sources)
            files = (self._outputs.train, self._outputs.eval)
            return self._seen == {row_digest(r.value) for file in files for r in read_records(file)}
        except BadFile:
            return False

    def _add(self, row: Row, name: str, line: int) -> None:
        if (identity := row_digest(row)) in self._seen:
            self.counts.duplicates += 1
            return
        self._seen.add(identity)
        self._splitter.add(row)
        self._rows.write(_encode(row) + b"\n")
        self._origins.write(_encode({"file": name, "line": line}) + b"\n")

    def _convert(
        self, path: Path, name: str, shown: str, records: Iterable[Record]
    ) -> Iterator[tuple[int, Row]]:
        columns = self._text_columns if is_plain_text(path, self._columns) else self._columns
        wrong_kind: list[tuple[int, BadRow]] = []
        recognised = False
        for record in records:
            self.counts.read += 1
            try:
                yield record.line, columns.convert_record(record)
                recognised = True
            except BadRow as error:
                self._reject(name, shown, record, error)
                if isinstance(error, UnknownLayout | PreferencePair) and not recognised:
                    wrong_kind.append((record.line, error))
                    if len(wrong_kind) == _UNREADABLE_AFTER:
                        break
        if wrong_kind and not recognised:
            line, first = wrong_kind[0]
            raise BadFile(path, line, first.reason, first.fix or "")

    def _reject(self, name: str, shown: str, record: Record, error: BadRow) -> None:
        self.counts.rejected += 1
        self._first_rejection = self._first_rejection or (f"{shown}:{record.line}", error)
        text = record.value if record.error else _encode(record.value).decode()
        entry = Rejection(name, record.line, printable(error.reason), printable(text[:_EXCERPT]))
        self._rejected.write(_encode(entry) + b"\n")

    def enforce(self, limit: float) -> None:
        counts = self.counts
        if not counts.read:
            raise UserError(
                "the sources hold no records", "check that the files are the right ones"
            )
        too_many = counts.rejected > limit * counts.read or counts.rejected == counts.read
        if too_many and self._first_rejection:
            place, first = self._first_rejection
            listed = f"those in {short_path(self._outputs.rejected)}"
            fix = f"{first.fix}. To leave out {listed}," if first.fix else f"correct {listed}, or"
            with atomic_open(self._outputs.rejected) as file:
                file.writelines(_rewound(self._rejected))
            raise UserError(
                f"{counts.rejected:,} of {plural(counts.read, 'record')} were rejected"
                f" ({counts.rejected / counts.read:.1%}; the limit is {limit:.1%}), so no data was"
                f" written. The first is {place}: {first.reason}",
                f"{fix} raise --max-rejected"
                if counts.rejected < counts.read
                else first.fix or f"correct {listed}",
            )

    def write(self, manifest: Manifest) -> None:
        counts = self.counts
        with replacing_together(self._outputs.every) as partials:
            with contextlib.ExitStack() as stack:
                train, evaluation, rejected, origins = (
                    stack.enter_context(p.open("wb")) for p in partials[:-1]
                )
                rejected.writelines(_rewound(self._rejected))
                rows = zip(
                    self._splitter.eval_rows().tolist(),
                    _rewound(self._rows),
                    _rewound(self._origins),
                    strict=True,
                )
                for held_out, row, origin in rows:
                    (evaluation if held_out else train).write(row)
                    counts.eval += held_out
                    counts.train += not held_out
                    place = (b"eval", counts.eval) if held_out else (b"train", counts.train)
                    origins.write(b'{"split":"%s","row":%d,' % place + origin[1:])
            hashes: dict[str, str | None] = {
                "train": hash_file(partials[0]),
                "eval": hash_file(partials[1]),
            }
            manifest = msgspec.structs.replace(
                manifest, outputs=hashes, counts=counts, ignored_fields=self.ignored_fields
            )
            partials[-1].write_bytes(msgspec.json.format(_encode(manifest)) + b"\n")


def _rewound(file: IO[bytes]) -> IO[bytes]:
    file.seek(0)
    return file
