"""From source files to a train set and an eval set, with every record accounted for."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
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
    Outputs,
    Settings,
    from_root,
    hash_inputs,
    input_files,
    read_manifest,
)
from gpuready.data.readers import SUFFIXES, find_files, read_records
from gpuready.data.record import BadFile, BadRow, Record, Row
from gpuready.data.split import Splitter
from gpuready.findings import Place
from gpuready.project import Project
from gpuready.recipe.schema import Data

_EXCERPT = 2000  # of a rejected record; its file and line lead to the rest
_encode = msgspec.json.Encoder(enc_hook=str).encode


@dataclass(frozen=True)
class Prepared:
    counts: Counts
    outputs: Outputs
    unchanged: bool = False

    def describe(self) -> str:
        c = self.counts
        text = (
            f"{plural(c.read, 'record')} read = {c.train:,} train + {c.eval:,} eval"
            f" + {plural(c.duplicates, 'duplicate')} + {c.rejected:,} rejected"
        )
        if self.unchanged:
            return f"Sources and settings are unchanged: {text}"
        see = f"; see {self.outputs.rejected.name}" if c.rejected else ""
        return f"{text}\nWrote {short_path(self.outputs.train)} and {self.outputs.eval.name}{see}"

    def to_json(self) -> dict[str, Any]:
        paths = {"train_path": self.outputs.train, "eval_path": self.outputs.eval}
        return {**msgspec.structs.asdict(self.counts), "unchanged": self.unchanged, **paths}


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
    _check_sources(project, settings, outputs)
    with locked(project.state("locks") / "prepare", "preparing the data"):
        files = input_files(settings.patterns, project.root, outputs)
        inputs = hash_inputs(files, project.root)
        previous, present = read_manifest(outputs), outputs.hashes()
        if previous and not again and previous.counts.rejected <= limit * previous.counts.read:
            current = Manifest(
                flags=flags,
                settings=settings,
                inputs=inputs,
                outputs=present,
                counts=previous.counts,
            )
            if current == previous:
                return Prepared(previous.counts, outputs, unchanged=True)
        if not overwrite:
            _refuse_to_lose_work(outputs, previous, present)
        with _Run(project, settings, outputs) as run:
            run.read(files)
            run.enforce(limit)
            run.write(flags, inputs)
        return Prepared(run.counts, outputs)


def _check_sources(project: Project, settings: Settings, outputs: Outputs) -> None:
    if not settings.patterns:
        raise UserError(
            "there is nothing to prepare", "pass --source FILE, or set data.sources in the recipe"
        )
    if len({path.resolve() for path in outputs.every}) < len(outputs.every):
        raise UserError(
            "two of the output files have the same path",
            "correct data.dataset_path or data.eval_path",
        )
    ours = {path.resolve() for path in outputs.every}
    for pattern in settings.patterns:
        if not find_files(pattern, project.root):
            fix = f"correct the path; in a folder we read {', '.join(SUFFIXES)}, gzipped or not"
            raise UserError(f"no data file matches {pattern}", fix)
        read = input_files([pattern], project.root, outputs)
        if not read or ours.intersection(path.resolve() for path in read):
            raise UserError(
                f"{pattern} is where the output goes",
                "write it elsewhere, with --out or data.dataset_path",
            )


def _refuse_to_lose_work(
    outputs: Outputs, previous: Manifest | None, present: dict[str, str | None]
) -> None:
    foreign = [
        getattr(outputs, name)
        for name, found in present.items()
        if found and (not previous or previous.outputs.get(name) != found)
    ]
    foreign += [outputs.manifest] if previous is None and outputs.manifest.exists() else []
    if foreign:
        raise UserError(
            f"{short_path(foreign[0])} was written or edited by someone"
            " else, and would be overwritten",
            "move it away or carry your edits into the sources; --force overwrites it",
        )


class _Run(contextlib.ExitStack):
    """Two passes, since the split needs every row first. Between them the rows wait on disk."""

    def __init__(self, project: Project, settings: Settings, outputs: Outputs):
        super().__init__()
        self.counts = Counts()
        self._root, self._settings, self._outputs = project.root, settings, outputs
        self._splitter = Splitter(settings.eval_split, settings.seed)
        self._first_rejection = ""
        outputs.train.parent.mkdir(parents=True, exist_ok=True)
        self._rows, self._origins, self._rejected = (
            self.enter_context(tempfile.TemporaryFile(dir=outputs.train.parent))  # noqa: SIM115
            for _ in range(3)
        )

    def read(self, files: list[Path]) -> None:
        trusted = set(input_files(self._settings.sources, self._root, self._outputs))
        seen: set[int] = set()
        with progress("Reading", unit="records") as bar:
            for path in files:
                name = from_root(path, self._root)
                for line, row in self._convert(path, name):
                    bar.update()
                    if (identity := row_digest(row)) in seen:
                        self.counts.duplicates += 1
                        continue
                    seen.add(identity)
                    self._splitter.add(row)
                    self._rows.write(
                        _encode(row if path in trusted else row | {"synthetic": True}) + b"\n"
                    )
                    self._origins.write(_encode({"file": name, "line": line}) + b"\n")

    def _convert(self, path: Path, name: str) -> Iterator[tuple[int, Row]]:
        columns = Columns(self._settings.columns)
        unknown: list[tuple[int, UnknownLayout]] = []
        recognised = False
        for record in read_records(path, columns):
            self.counts.read += 1
            try:
                if record.error:
                    raise BadRow(record.error)
                yield record.line, columns.convert(record.value)
                recognised = True
            except BadRow as error:
                self._reject(path, name, record, error.reason)
                if isinstance(error, UnknownLayout) and not recognised:
                    unknown.append((record.line, error))
                    if len(unknown) == 100:  # no need to read on
                        break
        if unknown and not recognised:
            line, first = unknown[0]
            raise BadFile(path, line, first.reason, first.fix)

    def _reject(self, path: Path, name: str, record: Record, reason: str) -> None:
        self.counts.rejected += 1
        self._first_rejection = self._first_rejection or f"{Place.of(path, record.line)}: {reason}"
        text = record.value if record.error else _encode(record.value).decode()
        entry = {
            "file": name,
            "line": record.line,
            "reason": printable(reason),
            "record": printable(text[:_EXCERPT]),
        }
        self._rejected.write(_encode(entry) + b"\n")

    def enforce(self, limit: float) -> None:
        counts = self.counts
        if not counts.read:
            raise UserError(
                "the sources hold no records", "check that the files are the right ones"
            )
        if counts.rejected > limit * counts.read or counts.rejected == counts.read:
            with atomic_open(self._outputs.rejected) as file:
                file.writelines(_rewound(self._rejected))
            raise UserError(
                f"{counts.rejected:,} of {plural(counts.read, 'record')} were rejected"
                f" ({counts.rejected / counts.read:.1%}; the limit is {limit:.1%}), so no data was"
                f" written. The first is {self._first_rejection}",
                f"correct those in {short_path(self._outputs.rejected)}, or raise --max-rejected",
            )

    def write(self, flags: Flags, inputs: dict[str, str]) -> None:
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
            manifest = Manifest(
                flags=flags, settings=self._settings, inputs=inputs, outputs=hashes, counts=counts
            )
            partials[-1].write_bytes(msgspec.json.format(_encode(manifest)) + b"\n")


def _rewound(file: IO[bytes]) -> IO[bytes]:
    file.seek(0)
    return file
