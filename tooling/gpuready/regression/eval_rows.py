"""The user's own eval rows, on which their export is judged."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from gpuready.data.conversation import validate
from gpuready.data.encode import EncodedRow, Encoder
from gpuready.data.outputs import Outputs
from gpuready.data.readers import read_records
from gpuready.data.record import BadRow
from gpuready.engine.models import Source
from gpuready.model.tokenizer import Tokenizer

_MOST_READ, _MOST_ROWS, _MOST_TOKENS = 1000, 16, 4096
_MOST_POSITIONS = 1024  # each costs a vocabulary of floats, in memory and in the cache


@dataclass(frozen=True)
class EvalRows:
    ids: list[list[int]]  # the longest first, each cut as training cut it
    trained: list[bytes]  # 1 for each token that the loss counts

    @property
    def every(self) -> int:
        """Logits are compared at every nth position of a row, counted back from its last."""
        return -(-sum(map(len, self.ids)) // _MOST_POSITIONS)

    def targets(self) -> list[int | None]:
        """At each of those positions, the next token, if the loss counts it."""
        return [
            ids[at] if at < len(ids) and trained[at] else None
            for ids, trained in zip(self.ids, self.trained, strict=True)
            for at in range((len(ids) - 1) % self.every + 1, len(ids) + 1, self.every)
        ]


def read_eval_rows(source: Source) -> EvalRows | None:
    """The longest row, and then the first ones that fit. None if the project has none."""
    if not (recipe := source.project.recipe):
        return None
    length = min(recipe.model.max_seq_length, source.architecture.context)
    rows = [(row.ids[:length].tolist(), bytes(row.trained[:length])) for row in _examples(source)]
    if not rows:
        return None
    chosen = [rows.pop(rows.index(max(rows, key=lambda row: len(row[0]))))]
    for row in rows[: _MOST_ROWS - 1]:
        if sum(len(ids) for ids, _ in (*chosen, row)) <= _MOST_TOKENS:
            chosen.append(row)
    return EvalRows([ids for ids, _ in chosen], [trained for _, trained in chosen])


def _examples(source: Source) -> Iterator[EncodedRow]:
    """A bad row is left out: it is for the preflight to report."""
    recipe = source.project.require_recipe()
    if not (path := Outputs.of(source.project, recipe.data).eval).is_file():
        return
    encoder = Encoder(
        Tokenizer(source.files.folder), completions_only=recipe.training.train_on_completions_only
    )
    for record in itertools.islice(read_records(path), _MOST_READ):
        with contextlib.suppress(BadRow):
            if not record.error:
                validate(record.value)
                yield from (e for e in encoder.encode([record.value]) if isinstance(e, EncodedRow))
