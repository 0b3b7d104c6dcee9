"""Rows as tokens, with those that are trained marked."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from gpuready.data.answers import Rendered, Renderer
from gpuready.data.conversation import is_document
from gpuready.data.record import BadRow, Row
from gpuready.data.word_cache import CachingEncoder
from gpuready.model.template import ChatTemplate
from gpuready.model.tokenizer import Tokenizer


class EncodedRow(NamedTuple):
    ids: array[int]  # before any truncation
    trained: bytearray  # 1 for each token that the loss counts
    stops: bool = True  # whether generation would end where each answer does
    end_token: int | None = None  # the one that ends the last answer, or the document
    dropped: int | None = None  # the first message whose reasoning the template leaves out


class Encoder:
    """Masks by position, so the end-of-turn token is trained even where it is also the padding."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        completions_only: bool = True,
        template: ChatTemplate | None = None,
    ):
        self._tokenizer, self._template = tokenizer, template
        self._words = CachingEncoder(tokenizer)
        self._completions_only = completions_only
        added = tokenizer.backend.get_added_tokens_decoder()
        self._swallow_space = {number for number, token in added.items() if token.rstrip}

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self._tokenizer, self._template)

    def encode(self, rows: Sequence[Row]) -> list[EncodedRow | BadRow]:
        results: dict[int, EncodedRow | BadRow] = {}
        rendered: dict[int, Rendered] = {}
        for index, row in enumerate(rows):
            try:
                is_text = is_document(row)
                rendered[index] = (
                    Rendered(row["text"], []) if is_text else self._renderer.render(row)
                )
            except BadRow as error:
                results[index] = error
        texts = [item.text for item in rendered.values()]
        spans = [[*item.answers, *item.excluded] for item in rendered.values()]
        for (index, item), (ids, ranges) in zip(
            rendered.items(), self._words.encode(texts, spans), strict=True
        ):
            is_text = is_document(rows[index])
            results[index] = self._document(ids) if is_text else self._chat(item, ids, ranges)
        return [results[index] for index in range(len(rows))]

    def encode_rendered(self, items: Sequence[Rendered]) -> list[EncodedRow]:
        spans = [[*item.answers, *item.excluded] for item in items]
        found = self._words.encode([item.text for item in items], spans)
        return [self._chat(item, *one) for item, one in zip(items, found, strict=True)]

    def _chat(self, item: Rendered, ids: array[int], ranges: list[tuple[int, int]]) -> EncodedRow:
        answers, excluded = ranges[: len(item.answers)], ranges[len(item.answers) :]
        if not self._completions_only:
            trained = _mask(len(ids), excluded, within=0)
        elif self._swallow_space:
            # The role's own token may have taken the space that an answer begins with.
            own = [
                (first + (item.text[start].isspace() and ids[first] in self._swallow_space), last)
                for (start, _), (first, last) in zip(item.answers, answers, strict=True)
                if first < last
            ]
            trained = _mask(len(ids), own)
        else:
            trained = _mask(len(ids), answers)
        end_token = ids[answers[-1][1] - 1] if answers and item.stops else None
        return EncodedRow(ids, trained, item.stops, end_token, item.dropped)

    def _document(self, ids: array[int]) -> EncodedRow:
        opening, end = array("I", self._tokenizer.opening_ids), self._tokenizer.id_of("eos_token")
        if ids[: len(opening)] != opening:
            ids = opening + ids
        if end is not None and end not in ids[-1:]:
            ids.append(end)
        return EncodedRow(ids, bytearray(b"\1") * len(ids), end is not None, end)


def windows(ids: array[int], limit: int, opening: Sequence[int]) -> Iterator[array[int]]:
    """A document as sequences of at most `limit` tokens.

    Nothing predicts a sequence's first token, so each later one begins with the
    beginning-of-sequence token, or else with the last token of the one before.
    """
    for start in range(1, len(ids), limit - 1):
        yield array("I", opening or [ids[start - 1]]) + ids[start : start + limit - 1]


def _mask(length: int, ranges: Sequence[tuple[int, int]], within: int = 1) -> bytearray:
    mask = bytearray([1 - within]) * length
    for start, end in ranges:
        mask[start:end] = bytes([within]) * (end - start)
    return mask
