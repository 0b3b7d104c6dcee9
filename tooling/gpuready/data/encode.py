"""Rows as the model sees them. This is the only place that tokenizes and masks."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from gpuready.data.answers import Renderer
from gpuready.data.pieces import PieceEncoder
from gpuready.data.record import BadRow, Row
from gpuready.model.tokenizer import Tokenizer


class Example(NamedTuple):
    ids: array[int]  # before any truncation
    trained: bytearray  # 1 for each token that the loss counts
    stops: bool


class Encoder:
    """Masks by position, so the end-of-turn token is trained even where it is also the padding."""

    def __init__(self, tokenizer: Tokenizer, *, completions_only: bool):
        self._renderer = Renderer(tokenizer)
        self._pieces = PieceEncoder(tokenizer)
        self._completions_only = completions_only

    def encode(self, rows: Sequence[Row]) -> list[Example | BadRow]:
        results: dict[int, Example | BadRow] = {}
        rendered = {}
        for index, row in enumerate(rows):
            try:
                rendered[index] = self._renderer.render(row)
            except BadRow as error:
                results[index] = error
        texts = [item.text for item in rendered.values()]
        edges = [[edge for answer in item.answers for edge in answer] for item in rendered.values()]
        for (index, item), (ids, bounds) in zip(
            rendered.items(), self._pieces.encode(texts, edges), strict=True
        ):
            trained = bytearray(len(ids))
            ranges = (
                zip(bounds[::2], bounds[1::2], strict=True)
                if self._completions_only
                else [(0, len(ids))]
            )
            for start, end in ranges:
                trained[start:end] = b"\1" * (end - start)
            results[index] = Example(ids, trained, item.stops)
        return [results[index] for index in range(len(rows))]
