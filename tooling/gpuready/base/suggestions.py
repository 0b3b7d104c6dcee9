"""Suggestions for names that were mistyped."""

from __future__ import annotations

from collections.abc import Iterable


def closest(word: str, known: Iterable[str]) -> str | None:
    import difflib

    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.65)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, known: Iterable[str]) -> str:
    """A remedy: the likeliest name, or else all of them."""
    names = list(known)
    match = closest(word, names)
    return f"did you mean {match}?" if match else f"use one of: {', '.join(names)}"
