"""A traceback's frames, and whose code each of them is."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

_FORMS = (
    r'File "(?P<file>[^"]{1,400})", line (?P<line>\d{1,9})(?:,? in (?P<function>\S+))?',
    # IPython's, and then rich's.
    r"(?:Cell |Input )(?P<file>In ?\[\d{1,9}\])(?:, line (?P<line>\d{1,9}))?"
    r"(?:, in (?P<function>[\w.<>]+))?",
    r"(?:File )?(?P<file>[^\s\"][^\"]{0,400}?\.pyx?|<ipython-input-[\w-]{1,40}>|<timed exec>)"
    r"(?::(?P<line>\d{1,9}))?,? in (?P<function>[\w.<>]+)(?:\(| line: |$)",
    r"File (?P<file>[^\s\"].{0,400}?):(?P<line>\d{1,9})(?:, in (?P<function>[\w.<>]+)|$)",
)
_FRAMES = tuple(map(re.compile, _FORMS))
_INSTALLED = re.compile(r".*(?:site|dist)-packages/(\w+)")
# Libraries that are often run from a checkout, and code that a library fetched or wrote.
_CHECKED_OUT = re.compile(
    r".*/(?:src/(transformers|peft|accelerate|diffusers|datasets|llamafactory|llmtuner|axolotl)/"
    r"|(trl)/(?:trainer|models)/|(verl)/(?:trainer|workers|utils|single_controller)/"
    r"|(transformers)_modules/|(unsloth)_compiled_cache/|(gpuready)/workers/)"
)
_PYTHONS_OWN = re.compile(r"^<(?:frozen|string)|/lib/python\d[\d.]*/|/Lib/|/bin/[\w-]+$|\.exe/")
_COMPILED = re.compile(r"(\w+)/[\w/]+\.p(?:yx|xi)$")
PYTHON = "python"


class Frame(NamedTuple):
    file: str
    line: int | None = None
    function: str = ""

    @property
    def package(self) -> str | None:
        """None for the user's own code, and PYTHON for the standard library and entry points."""
        path = self.path
        if found := _INSTALLED.match(path) or _CHECKED_OUT.match(path) or _COMPILED.match(path):
            return found[found.lastindex or 0]
        return PYTHON if _PYTHONS_OWN.search(path) else None

    @property
    def path(self) -> str:
        return "/" * (self.file[:4] == "src/") + self.file.replace("\\", "/")

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


def frame_in(text: str) -> Frame | None:
    """As Python, IPython or rich prints it."""
    if found := next(filter(None, (form.match(text) for form in _FRAMES)), None):
        line = found["line"]
        return Frame(found["file"], int(line) if line else None, found["function"] or "")
    return None


def last_own(frames: Sequence[Frame]) -> Frame | None:
    return next((frame for frame in reversed(frames) if frame.package is None), None)


def raised_in(frames: Sequence[Frame]) -> str | None:
    """The package that raised. None if the user's own code did, or if there are no frames."""
    return next((f.package for f in reversed(frames) if f.package != PYTHON), None)
