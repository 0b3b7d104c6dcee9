"""One row as the model will see it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from gpuready.base.commands import short_path
from gpuready.base.console import paint, printable
from gpuready.base.errors import UserError
from gpuready.base.files import hash_file
from gpuready.data.conversation import is_document, validate
from gpuready.data.encode import Encoder, windows
from gpuready.data.origins import places
from gpuready.data.outputs import Outputs
from gpuready.data.readers import read_records
from gpuready.data.record import BadFile, BadRow
from gpuready.model.tokenizer import Tokenizer
from gpuready.project import Project
from gpuready.workers.token_store import IGNORED_LABEL

_MARKS = {"context": ("", ""), "trained": ("⟦", "⟧"), "cut": ("✂", "")}
_STYLES = {"trained": "green", "cut": "red"}


@dataclass(frozen=True)
class Inspection:
    where: str
    input_ids: list[int]
    labels: list[int]
    parts: list[tuple[str, str]]  # context, trained or cut, with its text
    cut: int
    sequences: int = 1  # a long document is split, and the ids and labels are its first part's

    def render(self, *, colour: bool) -> str:
        trained = sum(label != IGNORED_LABEL for label in self.labels)
        heading = (
            f"{self.where}: {len(self.input_ids):,} tokens, of which the"
            f" {trained:,} in ⟦ ⟧ are trained"
        )
        heading += f"; {self.cut:,} more, after ✂, are cut off" if self.cut else ""
        if self.sequences > 1:
            heading = (
                f"{self.where}: a document that is trained whole, as {self.sequences:,} sequences"
            )
        body = ""
        for kind, text in self.parts:
            marked = printable(text).join(_MARKS[kind])
            body += paint(marked, _STYLES[kind]) if colour and kind in _STYLES else marked
        return f"{printable(heading)}\n\n{body}"

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "parts": [{"kind": kind, "text": text} for kind, text in self.parts]}


def inspect_row(
    project: Project, tokenizer: Tokenizer, line: int, *, evaluation: bool
) -> Inspection:
    recipe = project.require_recipe()
    outputs = Outputs.of(project, recipe.data)
    path = outputs.eval if evaluation else outputs.train
    if not path.is_file():
        raise UserError(f"there is no {short_path(path)}", project.command("prepare"))
    record = next((record for record in read_records(path) if record.line >= line), None)
    if record is None or record.line != line:
        raise UserError(
            f"no row begins on line {line} of {short_path(path)}", "name a line that holds one"
        )
    try:
        if record.error:
            raise BadRow(record.error)
        validate(record.value)
        (example,) = Encoder(
            tokenizer, completions_only=recipe.training.train_on_completions_only
        ).encode([record.value])
        if isinstance(example, BadRow):
            raise example
    except BadRow as error:
        raise BadFile(path, line, error.reason, error.fix or "correct that row") from None
    limit = recipe.model.max_seq_length
    splits = is_document(record.value)
    kinds = [
        "cut" if n >= limit and not splits else "trained" if on else "context"
        for n, on in enumerate(example.trained)
    ]
    tokens = list(zip(kinds, example.ids, strict=True))
    return Inspection(
        " from ".join(map(str, places(project, path, hash_file(path), [line]))),
        example.ids[:limit].tolist(),
        [token if kind == "trained" else IGNORED_LABEL for kind, token in tokens[:limit]],
        [
            (kind, tokenizer.decode([t for _, t in run]))
            for kind, run in itertools.groupby(tokens, lambda t: t[0])
        ],
        kinds.count("cut"),
        sum(1 for _ in windows(example.ids, limit, ())) if splits else 1,
    )
