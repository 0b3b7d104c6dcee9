"""Where a text can be cut, so that its tokens are those of its pieces.

A byte-level tokenizer never lets a token cross a special token, or run from a word into the space
after it. The smaller the pieces, the more often they repeat, so every safe cut is made.
"""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SPACE_INSIDE_TOKEN = re.compile(r"[^ĠĉĊčċČÂł\n]Ġ")  # as bytes are spelt in such a vocabulary
_TWO_DIGITS = re.compile(r"[0-9][0-9]")
_LAST_WHITESPACE = 0x3000
_IS_WHITESPACE = np.array([chr(code).isspace() for code in range(_LAST_WHITESPACE + 2)])


class Cutter:
    def __init__(self, backend: Any):
        added = backend.get_added_tokens_decoder().values()
        special = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        vocabulary = "\n".join(backend.get_vocab(with_added_tokens=False))
        plain = (token.content for token in added if not token.special)
        self._between_digits = not any(map(_TWO_DIGITS.search, (vocabulary, *plain)))
        self.suits = _splits_at_words(backend) and not _SPACE_INSIDE_TOKEN.search(vocabulary)

    def starts(self, text: str, codes: NDArray[np.uint32]) -> NDArray[np.bool_]:
        """For each character of the text, whose `codes` these are, whether a piece begins there."""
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
            t.lstrip or t.rstrip or t.single_word or (not t.special and re.search(r"\s", t.content))
            for t in added
        )
    )
