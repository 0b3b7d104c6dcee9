"""Tokenizing a corpus faster, by tokenizing each distinct word of it once.

A batch is split, looked up and put together as arrays. A dict would spend most of the time waiting
for memory, one word after another. A tokenizer whose text cannot be split gets each text whole.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuready.data.word_boundaries import word_boundaries
from gpuready.model.tokenizer import Tokenizer

Indices = NDArray[np.intp]
Spans = Sequence[tuple[int, int]]

_AWKWARD = (" ", "  ", "\n", "\t", "a", "'s", "12", ".")
_MOST_CACHED_TOKENS = 2_000_000
_LONGEST_SPOT_CHECK = 100_000  # tokenized whole, a character takes over 100 bytes
_TOKENIZED_AT_ONCE = 4096  # each result is large until its ids are copied out


class Encoded(NamedTuple):
    ids: array[int]
    ranges: list[tuple[int, int]]  # for each span of characters, the tokens that overlap it


class _Offsets(NamedTuple):
    starts: Sequence[int]
    ends: Sequence[int]

    @classmethod
    def of(cls, offsets: list[tuple[int, int]]) -> _Offsets:
        return cls(*zip(*offsets, strict=True)) if offsets else cls((), ())

    def token_edge(self, place: int, is_end: bool) -> int:
        """A token that lies across the place counts as within the span."""
        if is_end:
            return bisect.bisect_left(self.starts, place)
        return bisect.bisect_right(self.ends, place)


class _WordCache:
    """The ids of the words met so far, by each word's hash."""

    def __init__(self, backend: Any, context: str):
        self._backend, self._context = backend, context
        self._context_tokens = len(backend.encode(context, add_special_tokens=False).ids)
        self.offsets = functools.lru_cache(maxsize=4096)(self._find_offsets)
        self._clear()

    def _clear(self) -> None:
        self._hashes = np.empty(0, np.uint64)  # in order, and with them, places in `_ids`
        self._firsts, self._counts = np.empty(0, np.intp), np.empty(0, np.intp)
        self._ids = array("I")

    def look_up(
        self, text: str, edges: Indices, hashes: NDArray[np.uint64]
    ) -> tuple[array[int], Indices]:
        """The ids of the words between the edges, and how many come before each edge."""
        if len(self._ids) > _MOST_CACHED_TOKENS:
            self._clear()
        distinct, kinds = np.unique(hashes, return_inverse=True)
        places = self._hashes.searchsorted(distinct)
        new = places == self._hashes.searchsorted(distinct, side="right")
        example = np.empty(len(distinct), np.intp)
        example[kinds] = np.arange(len(kinds))
        spans = zip(edges[example[new]].tolist(), edges[example[new] + 1].tolist(), strict=True)
        self._add([text[start:end] for start, end in spans], distinct[new], places[new])
        places += new.cumsum() - new
        counts = self._counts[places][kinds]
        before = np.concatenate([[0], counts.cumsum()])
        taken = np.repeat(self._firsts[places][kinds] - before[:-1], counts) + np.arange(before[-1])
        return array("I", np.frombuffer(self._ids, np.uint32)[taken].tobytes()), before

    def _add(self, words: list[str], hashes: NDArray[np.uint64], places: Indices) -> None:
        ends = [len(self._ids)]
        for start in range(0, len(words), _TOKENIZED_AT_ONCE):
            some = words[start : start + _TOKENIZED_AT_ONCE]
            texts = [self._context + word if word[0] == " " else word for word in some]
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
            for word, encoding in zip(some, encodings, strict=True):
                self._ids.extend(encoding.ids[self._context_tokens * (word[0] == " ") :])
                ends.append(len(self._ids))
        self._hashes = np.insert(self._hashes, places, hashes)
        self._firsts = np.insert(self._firsts, places, ends[:-1])
        self._counts = np.insert(self._counts, places, np.diff(ends))

    def _find_offsets(self, word: str) -> _Offsets:
        context = self._context if word[0] == " " else ""
        offsets = self._backend.encode(context + word, add_special_tokens=False).offsets
        own = offsets[self._context_tokens if context else 0 :]
        return _Offsets.of([(start - len(context), end - len(context)) for start, end in own])


class CachingEncoder:
    def __init__(self, tokenizer: Tokenizer):
        self._backend = tokenizer.backend
        self._boundaries = word_boundaries(self._backend)
        self._context = self._boundaries.context if self._boundaries else ""
        self._cache = _WordCache(self._backend, self._context)
        # Its settings cannot tell us how a tokenizer's own pattern treats whitespace. A trial can.
        self.encode(["a" + "".join(map("".join, itertools.product(_AWKWARD, repeat=4)))], [()])

    @property
    def by_word(self) -> bool:
        return self._boundaries is not None

    def encode(self, texts: Sequence[str], spans: Sequence[Spans]) -> list[Encoded]:
        """No special token is added. `spans` holds ranges of characters for each text."""
        if self._boundaries and texts:
            encoded = self._by_word(texts, spans)
            for index, text in enumerate(texts):
                if self._context and text.startswith(" "):  # it would pass for a later word
                    (encoded[index],) = self._whole([text], [spans[index]])
            if len(texts[0]) > _LONGEST_SPOT_CHECK:
                return encoded
            if encoded[0].ids == self._whole(texts[:1], [()])[0].ids:
                return encoded
            self._boundaries = None
        return self._whole(texts, spans)

    def _whole(self, texts: Sequence[str], spans: Sequence[Spans]) -> list[Encoded]:
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        return [
            Encoded(array("I", encoding.ids), [(edge(a, False), edge(b, True)) for a, b in own])
            for encoding, own in zip(encodings, spans, strict=True)
            for edge in [_Offsets.of(encoding.offsets if own else []).token_edge]
        ]

    def _by_word(self, texts: Sequence[str], spans: Sequence[Spans]) -> list[Encoded]:
        assert self._boundaries
        # Each text is followed by a word that no rule takes for a letter or a space.
        text = "".join(f"{one}\0" for one in texts)
        begins = [0, *itertools.accumulate(len(one) + 1 for one in texts)]
        ends = [begin - 1 for begin in begins[1:]]
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        splits = np.append(self._boundaries.starts(text, codes), True)
        splits[begins + ends] = True
        edges = np.flatnonzero(splits)
        ids, before = self._cache.look_up(text, edges, _hashes(codes, edges))

        def token_edges(places: list[int], is_end: bool = False) -> list[int]:
            words = edges.searchsorted(places, side="right") - 1
            tokens: list[int] = before[words].tolist()
            for index in np.flatnonzero(edges[words] != places).tolist():  # within a word
                start, end = edges[words[index] : words[index] + 2].tolist()
                offsets = self._cache.offsets(text[start:end])
                tokens[index] += offsets.token_edge(places[index] - start, is_end)
            return tokens

        asked = [(begins[n] + a, begins[n] + b) for n, own in enumerate(spans) for a, b in own]
        found = zip(
            token_edges([start for start, _ in asked]),
            token_edges([end for _, end in asked], is_end=True),
            strict=True,
        )
        return [
            Encoded(
                ids[first:last],
                [(a - first, b - first) for a, b in itertools.islice(found, len(own))],
            )
            for first, last, own in zip(
                token_edges(begins[:-1]), token_edges(ends), spans, strict=True
            )
        ]


def _hashes(codes: NDArray[np.uint32], edges: Indices) -> NDArray[np.uint64]:
    """Each word's characters, weighted by a random 64-bit number for each place in a word.

    Among a million words, the chance that two share a hash is of the order of one in ten million.
    """
    lengths = np.diff(edges)
    weights = np.random.PCG64(0).random_raw(lengths.max())
    terms = weights[np.arange(len(codes)) - np.repeat(edges[:-1], lengths)]
    terms *= codes + 1
    return np.add.reduceat(terms, edges[:-1])
