"""Suggestions for names that were mistyped."""

from __future__ import annotations

import re
from collections.abc import Iterable

_LIKELY = 0.7
_LONGEST_NAME = 200
_MOST_LISTED = 20


def closest(word: str, known: Iterable[str]) -> str | None:
    """The name that `word` is a likely typo of, or the only name that it abbreviates."""
    names, typed = list(known), _words(word)
    if not names or not typed or len(word) > _LONGEST_NAME:
        return None
    best = max(names, key=lambda name: (_likeness(typed, _words(name)), _ratio(word, name)))
    if _likeness(typed, _words(best)) >= _LIKELY:
        return best
    longer = [name for name in names if set(typed) < set(_words(name))]
    return longer[0] if len(longer) == 1 else None


def suggest(word: str, known: Iterable[str]) -> str:
    """A remedy: the likeliest name, or else the names to choose from."""
    names = list(known)
    if match := closest(word, names):
        return f"did you mean {match}?"
    nearest = set(sorted(names, key=lambda n: -_ratio(word[:_LONGEST_NAME], n))[:_MOST_LISTED])
    more = f", and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return f"use one of: {', '.join(name for name in names if name in nearest)}{more}"


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _likeness(typed: list[str], name: list[str]) -> float:
    """Of the words that differ: `eval_steps` is no typo of `save_steps`."""
    mine = "".join(word for word in typed if word not in name)
    theirs = "".join(word for word in name if word not in typed)
    return _ratio(mine, theirs)


def _ratio(one: str, other: str) -> float:
    import difflib

    return difflib.SequenceMatcher(None, one, other).ratio()
