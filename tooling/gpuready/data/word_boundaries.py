"""Where a text can be split into words whose tokens, joined, are those of the whole text.

The shorter the words, the more often they repeat, so every safe split is made.
"""

from __future__ import annotations

import json
import re
import string
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

_SPACE_INSIDE_TOKEN = re.compile(r"[^ĠĉĊčċČÂł\n]Ġ")  # as bytes are spelt in such a vocabulary
_TWO_DIGITS = re.compile(r"[0-9][0-9]")
_LAST_WHITESPACE = 0x3000
_IS_WHITESPACE = np.array([chr(code).isspace() for code in range(_LAST_WHITESPACE + 2)])
_METASPACE = "▁"


class WordBoundaries(Protocol):
    # What a word that begins with a space is tokenized after, so as not to pass for a text's start.
    context: str

    def starts(self, text: str, codes: NDArray[np.uint32]) -> NDArray[np.bool_]:
        """For each character of the text, whose `codes` these are, whether a word begins there."""


def word_boundaries(backend: Any) -> WordBoundaries | None:
    """None if this tokenizer must be given each text whole."""
    normalizing, splitting = _steps(backend.normalizer), _steps(backend.pre_tokenizer)
    added = backend.get_added_tokens_decoder().values()
    vocabulary = "\n".join(backend.get_vocab(with_added_tokens=False))
    if any(token.single_word for token in added):
        return None
    if any(step["type"] == "ByteLevel" for step in splitting):
        suits = (
            all(step["type"] == "NFC" for step in normalizing)
            and all(step["type"] in ("ByteLevel", "Split", "Digits") for step in splitting)
            and not any(step.get("add_prefix_space") for step in splitting)
            and not any(t.lstrip or t.rstrip for t in added)
            and not any(re.search(r"\s", t.content) for t in added if not t.special)
            and not _SPACE_INSIDE_TOKEN.search(vocabulary)
        )
        return _ByteLevel(vocabulary, added) if suits else None
    suits = (
        _METASPACE in vocabulary
        and all(
            step["type"] in ("NFC", "Prepend", "Metaspace", "Digits")
            or step.get("pattern") == {"String": " "}
            for step in (*normalizing, *splitting)
        )
        and not any(re.search(r"\S ", token.content) for token in added)
    )
    boundaries = _SentencePiece(vocabulary, added)
    return boundaries if suits and boundaries.context else None


class _ByteLevel:
    """No token crosses a special token, or runs from a word into the space after it."""

    context = ""

    def __init__(self, vocabulary: str, added: Any):
        special = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        plain = (token.content for token in added if not token.special)
        self._between_digits = not any(map(_TWO_DIGITS.search, (vocabulary, *plain)))

    def starts(self, text: str, codes: NDArray[np.uint32]) -> NDArray[np.bool_]:
        blank = _IS_WHITESPACE.take(codes, mode="clip")
        letter = (codes | 32) - ord("a") < 26  # below "a", the unsigned difference wraps
        special = [match.span() for match in self._special.finditer(text)]
        letter[[start for start, _ in special]] = False
        space = codes == ord(" ")
        begins = np.zeros(len(codes), dtype=bool)
        # Whitespace forms a token of its own, but for the last space before a word.
        begins[1:] = space[1:] & ~blank[:-1]
        begins[:-1] |= space[:-1] & letter[1:]
        begins[2:] |= letter[2:] & (codes[1:-1] == ord("\n")) & ~blank[:-2]
        if self._between_digits:
            digit = codes - ord("0") < 10
            begins[1:] |= digit[1:] & digit[:-1]
        for start, end in special:
            begins[start:end] = False
        begins[[edge for span in special for edge in span if edge < len(text)]] = True
        return begins


class _SentencePiece:
    """A word begins at a space, unless a token could join that to the character before it."""

    def __init__(self, vocabulary: str, added: Any):
        # An added token may swallow the next space, and the text after it may be given one more.
        joining = {_METASPACE, *(token.content[-1:] for token in added)}
        joining.update(re.findall(f"(.)(?={_METASPACE})", vocabulary))
        joining.update(*(re.findall(f"(.)(?={_METASPACE})", token.content) for token in added))
        self._joins = np.zeros(0x110000, dtype=bool)
        self._joins[: len(_IS_WHITESPACE)] = _IS_WHITESPACE
        self._joins[[ord(character) for character in joining if character]] = True
        self.context = next((c for c in string.ascii_letters if c not in joining), "")

    def starts(self, text: str, codes: NDArray[np.uint32]) -> NDArray[np.bool_]:
        begins = np.zeros(len(codes), dtype=bool)
        begins[1:] = (codes[1:] == ord(" ")) & ~self._joins[codes[:-1]]
        return begins


def _steps(component: Any) -> list[dict[str, Any]]:
    if component is None:
        return []
    settings = json.loads(component.__getstate__())
    return list(settings.get("pretokenizers", settings.get("normalizers", [settings])))
