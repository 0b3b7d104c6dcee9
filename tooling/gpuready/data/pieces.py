"""Tokenizing a corpus faster, by tokenizing each distinct word once.

A byte-level tokenizer never lets a token cross a special token, or run from a word into the space
after it. So a text's tokens are those of its pieces, and most pieces have been seen before. Any
other tokenizer gets each text as a single piece.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import json
import re
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuready.model.tokenizer import Tokenizer

_WORD = re.compile(r"\s*\S+(?:[^\S ]\s*\S*)*|\s+")
_SPACE_INSIDE_TOKEN = re.compile(r"[^ĠĉĊčċČÂł\n]Ġ")  # as bytes are spelt in such a vocabulary
_MOST_REMEMBERED_CHARACTERS = 2_000_000
_ID_BYTES = array("I").itemsize


class Encoded(NamedTuple):
    ids: array[int]
    boundaries: list[int]  # for each character position asked about, the token that holds it


class PieceEncoder:
    def __init__(self, tokenizer: Tokenizer):
        self._backend = tokenizer.backend
        added = self._backend.get_added_tokens_decoder().values()
        special = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")
        self._by_word = _splits_at_words(self._backend)
        self._known: dict[str, bytes] = {}
        self._remembered = 0
        self._token_ends = functools.lru_cache(maxsize=4096 if self._by_word else 1)(
            self._find_token_ends
        )

    def encode(self, texts: Sequence[str], positions: Sequence[Sequence[int]]) -> list[Encoded]:
        split = [self._split(text) for text in texts]
        self._learn(split)
        encoded = list(map(self._assemble, split, positions))
        # The rule above is checked against the tokenizer itself in every batch.
        if self._by_word and texts and encoded[0].ids.tolist() != self._whole(texts[0]).ids:
            self._by_word = False
            return self.encode(texts, positions)
        return encoded

    def _whole(self, text: str) -> Any:
        return self._backend.encode(text, add_special_tokens=False)

    def _split(self, text: str) -> list[str]:
        if not self._by_word:
            return [text]
        pieces: list[str] = []
        for number, part in enumerate(self._special.split(text)):
            pieces += [part] if number % 2 else _WORD.findall(part)
        return pieces

    def _learn(self, split: list[list[str]]) -> None:
        if self._remembered > _MOST_REMEMBERED_CHARACTERS:
            self._known, self._remembered = {}, 0
        new = list(set().union(*split).difference(self._known))
        self._remembered += sum(map(len, new))
        encodings = self._backend.encode_batch_fast(new, add_special_tokens=False)
        self._known.update(zip(new, (array("I", e.ids).tobytes() for e in encodings), strict=True))

    def _assemble(self, pieces: list[str], positions: Sequence[int]) -> Encoded:
        parts = list(map(self._known.__getitem__, pieces))
        starts = [0, *itertools.accumulate(map(len, pieces))]
        boundaries = []
        for position in positions:
            index = bisect.bisect_right(starts, position) - 1
            count = sum(map(len, parts[:index])) // _ID_BYTES
            if inside := position - starts[index]:
                count += bisect.bisect_right(self._token_ends(pieces[index]), inside)
            boundaries.append(count)
        return Encoded(array("I", b"".join(parts)), boundaries)

    def _find_token_ends(self, piece: str) -> list[int]:
        return [end for _, end in self._whole(piece).offsets]


def _splits_at_words(backend: Any) -> bool:
    def steps(component: Any) -> list[dict[str, Any]]:
        settings: Any = json.loads(component.__getstate__()) if component else {"type": "NFC"}
        return list(settings.get("pretokenizers") or settings.get("normalizers") or [settings])

    splitting = steps(backend.pre_tokenizer)
    added = backend.get_added_tokens_decoder().values()
    return (
        all(step["type"] == "NFC" for step in steps(backend.normalizer))
        and any(step["type"] == "ByteLevel" for step in splitting)
        and all(step["type"] in ("ByteLevel", "Split", "Digits") for step in splitting)
        and not any(step.get("add_prefix_space") for step in splitting)
        and not any(
            t.lstrip or t.rstrip or t.single_word or re.search(r"\S ", t.content) for t in added
        )
        and not _SPACE_INSIDE_TOKEN.search("\n".join(backend.get_vocab(with_added_tokens=False)))
    )
