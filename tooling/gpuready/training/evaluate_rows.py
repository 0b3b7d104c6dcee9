"""The eval rows that are tried, as the tokens that training makes of them."""

from __future__ import annotations

import random
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from gpuready.base.errors import UserError
from gpuready.data.conversation import is_document, is_trained
from gpuready.data.encode import EncodedRow, Encoder, windows
from gpuready.data.readers import read_records
from gpuready.data.record import Row
from gpuready.model.tokenizer import Tokenizer
from gpuready.recipe.schema import Recipe

T = TypeVar("T")


class NoEvalRows(UserError):
    pass


@dataclass(frozen=True)
class EvalRow:
    """A chat, or one sequence of a document."""

    line: int
    ids: array[int]
    trained: bytearray
    # A chat's last answer and all before it, if the model is to write that answer.
    prompt: list[int] = field(default_factory=list)
    reference: list[int] = field(default_factory=list)
    messages: Sequence[Row] = ()

    @property
    def trained_tokens(self) -> int:
        return self.trained.count(1, 1)  # nothing predicts the first token


def choose_rows(
    path: Path, usable: list[int], recipe: Recipe, tokenizer: Tokenizer, most: int
) -> list[EvalRow]:
    """All on the `usable` lines, or the same random sample each time."""
    lines = set(_sample(usable, most))
    records = [(line, row) for line, row, _ in read_records(path) if line in lines]
    rows = [row for _, row in records]
    answers = examples = Encoder(tokenizer).encode(rows)
    if not recipe.training.train_on_completions_only:
        examples = Encoder(tokenizer, completions_only=False).encode(rows)
    chosen: list[EvalRow] = []
    for (line, row), example, answer in zip(records, examples, answers, strict=True):
        if isinstance(example, EncodedRow) and isinstance(answer, EncodedRow):
            chosen += _sequences(line, row, example, answer, recipe, tokenizer)
    return _sample([row for row in chosen if row.trained_tokens], most)


def _sequences(
    line: int,
    row: Row,
    example: EncodedRow,
    answers: EncodedRow,
    recipe: Recipe,
    tokenizer: Tokenizer,
) -> Iterator[EvalRow]:
    limit = recipe.model.max_seq_length
    if is_document(row):
        for ids in windows(example.ids, limit, tokenizer.opening_ids):
            yield EvalRow(line, ids, example.trained[: len(ids)])
        return
    ids, messages = example.ids, row["messages"]
    end = answers.trained.rfind(1) + 1
    start = answers.trained.rfind(0, 0, end) + 1
    if not (is_trained(messages[-1]) and 0 < start < limit):
        start = end = 0
    prompt, reference = list(ids[:start]), list(ids[start:end])
    yield EvalRow(line, ids[:limit], example.trained[:limit], prompt, reference, messages)


def _sample(items: list[T], most: int) -> list[T]:
    if len(items) <= most:
        return items
    return [items[index] for index in sorted(random.Random(0).sample(range(len(items)), most))]
