"""Tokenizing a corpus faster, by tokenizing each distinct word once.

A byte-level tokenizer never lets a token cross a special token, or run from a word into the space
after it. So a text's tokens are those of its pieces, and most pieces have been seen before. Any
other tokenizer gets each text whole.

Time goes to new pieces, and to the processor's cache misses in a large table of known ones. Both
fall as the pieces get smaller, so a text is cut wherever that is safe.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import json
import os
import re
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpuready.model.tokenizer import Tokenizer

# Whitespace forms a token of its own, but for the last space before a word.
_SPACE_WITHIN_WHITESPACE = re.compile(r" (?<=\s )(?![A-Za-z])")
_LONE_NEWLINE_BEFORE_WORD = re.compile(r"\n(?<=\S\n)(?=[A-Za-z])")
_BETWEEN_DIGITS = re.compile(r"(?<=[0-9])(?=[0-9])")
_TWO_DIGITS = re.compile(r"[0-9][0-9]")
_AWKWARD = (" ", "  ", "\n", "\t", "a", "'s", "12", ".")
_SPACE_INSIDE_TOKEN = re.compile(r"[^ĠĉĊčċČÂł\n]Ġ")  # as bytes are spelt in such a vocabulary
_MOST_REMEMBERED_CHARACTERS = 3_000_000
_PARALLELISM = "TOKENIZERS_PARALLELISM"
_ID_BYTES = array("I").itemsize


class Encoded(NamedTuple):
    ids: array[int]
    boundaries: list[int]  # for each character position asked about, the token that holds it


class _Known(dict[str, bytes]):
    """Each piece's ids, as bytes, found when it is first asked for."""

    def __init__(self, backend: Any, special: Sequence[str], *, by_digit: bool):
        self._encode = backend.encode_batch_fast
        self._characters = 0
        self._by_digit = by_digit
        self.update(
            {token: array("I", [backend.token_to_id(token)]).tobytes() for token in special}
        )

    def __missing__(self, piece: str) -> bytes:
        if self._by_digit and _TWO_DIGITS.search(piece):  # not remembered: numbers seldom return
            return b"".join(map(self.__getitem__, _BETWEEN_DIGITS.split(piece)))
        (encoding,) = self._encode([piece], add_special_tokens=False)
        self._characters += len(piece)
        self[piece] = ids = array("I", encoding.ids).tobytes()
        return ids

    def trim(self) -> None:
        """Forget the latest first: a common piece is met early, and a late one is likely rare."""
        if self._characters > _MOST_REMEMBERED_CHARACTERS:
            while self._characters > 0.75 * _MOST_REMEMBERED_CHARACTERS:
                self._characters -= len(self.popitem()[0])


class PieceEncoder:
    def __init__(self, tokenizer: Tokenizer):
        self._backend = tokenizer.backend
        added = self._backend.get_added_tokens_decoder().values()
        special = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")
        vocabulary = "\n".join(self._backend.get_vocab(with_added_tokens=False))
        plain = "\n".join([vocabulary, *(token.content for token in added if not token.special)])
        self._known = _Known(self._backend, special, by_digit=not _TWO_DIGITS.search(plain))
        self._token_ends = functools.lru_cache(maxsize=16384)(self._find_token_ends)
        # Its settings cannot tell us how a tokenizer's own pattern treats whitespace. A trial can.
        trial = "".join(map("".join, itertools.product(_AWKWARD, repeat=4)))
        self._by_word = _splits_at_words(self._backend, vocabulary) and self._agrees(trial)

    def encode(self, texts: Sequence[str], positions: Sequence[Sequence[int]]) -> list[Encoded]:
        """`positions` holds, for each text, places in it in rising order."""
        self._by_word = self._by_word and all(map(self._agrees, texts[:1]))  # and a spot check
        if self._by_word:
            self._known.trim()
            with _single_threaded():
                return list(map(self._piecewise, texts, positions))
        return [
            Encoded(array("I", whole.ids), [bisect.bisect_right(ends, place) for place in places])
            for whole, places in zip(self._whole(texts), positions, strict=True)
            for ends in [_ends(whole)]
        ]

    def _agrees(self, text: str) -> bool:
        with _single_threaded():
            return bool(self._piecewise(text, ()).ids.tolist() == self._whole([text])[0].ids)

    def _whole(self, texts: Sequence[str]) -> Any:
        return self._backend.encode_batch(texts, add_special_tokens=False)

    def _find_token_ends(self, piece: str) -> list[int]:
        return _ends(self._whole([piece])[0])

    def _piecewise(self, text: str, positions: Sequence[int]) -> Encoded:
        look_up, pending = self._known.__getitem__, list(reversed(positions))
        ids, boundaries, start = array("I"), [], 0
        for part in self._special.split(text):
            words = _words(part) if " " in part else [part]
            while pending and pending[-1] < start + len(part):
                boundaries.append(len(ids) + self._tokens_before(words, pending.pop() - start))
            ids.frombytes(b"".join(map(look_up, words)))
            start += len(part)
        return Encoded(ids, boundaries + [len(ids)] * len(pending))

    def _tokens_before(self, words: list[str], position: int) -> int:
        count = 0
        for word in words:
            if position < len(word):
                return count + (position and bisect.bisect_right(self._token_ends(word), position))
            count += len(self._known[word]) // _ID_BYTES
            position -= len(word)
        return count


@contextlib.contextmanager
def _single_threaded() -> Iterator[None]:
    """Handing one word to the library's threads costs more than tokenizing it."""
    before = os.environ.get(_PARALLELISM, "true")
    os.environ[_PARALLELISM] = "false"
    try:
        yield
    finally:
        os.environ[_PARALLELISM] = before


def _words(text: str) -> list[str]:
    """Cut before each space or word that begins a token. `re.split` is far slower."""
    if "\0" in text or "\1" in text:
        return [text]
    hidden = _SPACE_WITHIN_WHITESPACE.sub("\1", _LONE_NEWLINE_BEFORE_WORD.sub("\n\0", text))
    return hidden.replace(" ", "\0 ").replace("\1", " ").split("\0")


def _ends(encoding: Any) -> list[int]:
    return [end for _, end in encoding.offsets]


def _splits_at_words(backend: Any, vocabulary: str) -> bool:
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
        and not _SPACE_INSIDE_TOKEN.search(vocabulary)
    )
