"""Tokenizing a corpus faster, by tokenizing each distinct piece of it once.

A batch is cut, looked up and put together as arrays. A dict would spend most of the time waiting
for memory, one word after another. A tokenizer whose text cannot be cut gets each text whole.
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

from gpuready.data.cuts import Cutter
from gpuready.model.tokenizer import Tokenizer

Indices = NDArray[np.intp]

_AWKWARD = (" ", "  ", "\n", "\t", "a", "'s", "12", ".")
_MOST_REMEMBERED_TOKENS = 2_000_000
_LONGEST_SPOT_CHECK = 100_000  # tokenized whole, a character takes over 100 bytes
_TOKENIZED_AT_ONCE = 4096  # each result is large until its ids are copied out


class Encoded(NamedTuple):
    ids: array[int]
    boundaries: list[int]  # for each character position asked about, the token that holds it


class _Known:
    """The ids of the pieces met so far, by each piece's hash."""

    def __init__(self, backend: Any):
        self._backend = backend
        self._forget()

    def _forget(self) -> None:
        self._hashes = np.empty(0, np.uint64)  # in order, and with them, places in `_ids`
        self._firsts, self._counts = np.empty(0, np.intp), np.empty(0, np.intp)
        self._ids = array("I")

    def look_up(
        self, text: str, edges: Indices, hashes: NDArray[np.uint64]
    ) -> tuple[array[int], Indices]:
        """The ids of the pieces between the edges, and how many come before each edge."""
        if len(self._ids) > _MOST_REMEMBERED_TOKENS:
            self._forget()
        distinct, kinds = np.unique(hashes, return_inverse=True)
        places = self._hashes.searchsorted(distinct)
        new = places == self._hashes.searchsorted(distinct, side="right")
        example = np.empty(len(distinct), np.intp)
        example[kinds] = np.arange(len(kinds))
        spans = zip(edges[example[new]].tolist(), edges[example[new] + 1].tolist(), strict=True)
        self._learn([text[start:end] for start, end in spans], distinct[new], places[new])
        places += new.cumsum() - new
        counts = self._counts[places][kinds]
        before = np.concatenate([[0], counts.cumsum()])
        taken = np.repeat(self._firsts[places][kinds] - before[:-1], counts) + np.arange(before[-1])
        return array("I", np.frombuffer(self._ids, np.uint32)[taken].tobytes()), before

    def _learn(self, pieces: list[str], hashes: NDArray[np.uint64], places: Indices) -> None:
        ends = [len(self._ids)]
        for start in range(0, len(pieces), _TOKENIZED_AT_ONCE):
            some = pieces[start : start + _TOKENIZED_AT_ONCE]
            for encoding in self._backend.encode_batch_fast(some, add_special_tokens=False):
                self._ids.extend(encoding.ids)
                ends.append(len(self._ids))
        self._hashes = np.insert(self._hashes, places, hashes)
        self._firsts = np.insert(self._firsts, places, ends[:-1])
        self._counts = np.insert(self._counts, places, np.diff(ends))


class PieceEncoder:
    def __init__(self, tokenizer: Tokenizer):
        self._backend = tokenizer.backend
        self._cutter = Cutter(self._backend)
        self._known = _Known(self._backend)
        self._token_ends = functools.lru_cache(maxsize=16384)(self._find_token_ends)
        # Its settings cannot tell us how a tokenizer's own pattern treats whitespace. A trial can.
        trial = "".join(map("".join, itertools.product(_AWKWARD, repeat=4)))
        self._by_piece = self._cutter.suits and self._agrees(
            trial, self._piecewise([trial], [()])[0]
        )

    def encode(self, texts: Sequence[str], positions: Sequence[Sequence[int]]) -> list[Encoded]:
        """`positions` holds, for each text, places in it in rising order."""
        if self._by_piece and texts:
            encoded = self._piecewise(texts, positions)
            if len(texts[0]) <= _LONGEST_SPOT_CHECK:
                self._by_piece = self._agrees(texts[0], encoded[0])
            if self._by_piece:
                return encoded
        return [
            Encoded(array("I", whole.ids), [bisect.bisect_right(ends, place) for place in places])
            for whole, places in zip(self._whole(texts), positions, strict=True)
            for ends in [_ends(whole)]
        ]

    def _agrees(self, text: str, encoded: Encoded) -> bool:
        return bool(encoded.ids.tolist() == self._whole([text])[0].ids)

    def _whole(self, texts: Sequence[str]) -> Any:
        return self._backend.encode_batch(texts, add_special_tokens=False)

    def _find_token_ends(self, piece: str) -> list[int]:
        return _ends(self._backend.encode(piece, add_special_tokens=False))

    def _piecewise(self, texts: Sequence[str], positions: Sequence[Sequence[int]]) -> list[Encoded]:
        # Each text is followed by a piece that no rule of cutting takes for a letter or a space.
        text = "".join(f"{one}\0" for one in texts)
        begins = [0, *itertools.accumulate(len(one) + 1 for one in texts)]
        ends = [begin - 1 for begin in begins[1:]]
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        cuts = np.append(self._cutter.starts(text, codes), True)
        cuts[begins + ends] = True
        edges = np.flatnonzero(cuts)
        ids, before = self._known.look_up(text, edges, _hashes(codes, edges))

        def tokens_at(places: list[int]) -> list[int]:
            pieces = edges.searchsorted(places, side="right") - 1
            tokens: list[int] = before[pieces].tolist()
            for index in np.flatnonzero(edges[pieces] != places).tolist():  # within a piece
                start, end = edges[pieces[index] : pieces[index] + 2].tolist()
                within = self._token_ends(text[start:end])
                tokens[index] += bisect.bisect_right(within, places[index] - start)
            return tokens

        asked = [begins[number] + place for number, own in enumerate(positions) for place in own]
        found = iter(tokens_at(asked))
        return [
            Encoded(ids[first:last], [next(found) - first for _ in own])
            for first, last, own in zip(
                tokens_at(begins[:-1]), tokens_at(ends), positions, strict=True
            )
        ]


def _hashes(codes: NDArray[np.uint32], edges: Indices) -> NDArray[np.uint64]:
    """Each piece's characters, weighted by a random 64-bit number for each place in a piece.

    Among a million pieces, the chance that two share a hash is of the order of one in ten million.
    """
    lengths = np.diff(edges)
    weights = np.random.PCG64(0).random_raw(lengths.max())
    terms = weights[np.arange(len(codes)) - np.repeat(edges[:-1], lengths)]
    terms *= codes + 1
    return np.add.reduceat(terms, edges[:-1])


def _ends(encoding: Any) -> list[int]:
    return [end for _, end in encoding.offsets]
