"""The one table of other programs' error messages, and what each of them means."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from gpuready.findings.signatures import gpu, host, packages, script, training
from gpuready.findings.signatures.frames import Frame
from gpuready.findings.signatures.signature import UNKNOWN, Signature

__all__ = ["SIGNATURES", "UNKNOWN", "Patterns", "Signature", "match", "recognise"]

_MOST_BYTES = 16 << 20  # for the states that one set of patterns caches

# The first that matches wins, so those that say least come last.
SIGNATURES = tuple(
    sorted(
        (entry for part in (gpu, host, training, packages, script) for entry in part.SIGNATURES),
        key=lambda s: (s.role == "symptom", s.code == UNKNOWN, s.broad, "" in s.unless),
    )
)


class Patterns:
    """Many patterns, all sought in one pass. RE2 takes linear time whatever the text."""

    def __init__(self, patterns: Iterable[str]):
        import re2

        options = re2.Options()
        options.encoding = re2.Options.Encoding.LATIN1  # so that any bytes are text
        options.case_sensitive, options.max_mem = False, _MOST_BYTES
        self._set = re2.Set.SearchSet(options)
        for pattern in patterns:
            self._set.Add(f"(?m){pattern}")
        self._set.Compile()

    def found_in(self, text: str | bytes) -> Sequence[int]:
        """Their numbers, in order."""
        data = text.encode(errors="replace") if isinstance(text, str) else text
        return sorted(self._set.Match(data) or ())


@functools.cache
def _table() -> Patterns:
    return Patterns("|".join(entry.patterns) for entry in SIGNATURES)


@functools.cache
def _frames(pattern: str) -> Patterns:
    return Patterns([pattern])


def match(text: str, frames: Sequence[Frame] = ()) -> Signature | None:
    for number in _table().found_in(text):
        entry = SIGNATURES[number]
        if entry.within:
            listed = "\n".join(f"{frame.path} in {frame.function}" for frame in frames)
            if not _frames(entry.within).found_in(listed):
                continue
        found: Signature | None = entry.read(entry, text, frames) if entry.read else entry
        if found:
            return found
    return None


def recognise(text: str) -> Signature | None:
    """The signature of a worker's or pip's error, if it names a cause."""
    signature = match(text)
    return signature if signature and signature.code != UNKNOWN else None
