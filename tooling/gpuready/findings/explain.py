"""The finding codes in words: for `explain`, and as docs/codes.md when run as a module."""

from __future__ import annotations

import itertools

from gpuready.base.console import WIDTH, wrap
from gpuready.findings.codes import CODES, Code

_INTRODUCTION = """\
# Finding codes

<!-- Made by: python -m gpuready.findings.explain > docs/codes.md -->

Each finding names its own remedy. `gpuready explain CODE` says more about a code, such as when it
fails and when it only warns.
"""


def describe(name: str, code: Code) -> str:
    paragraphs = wrap(code.meaning, WIDTH - 2) + wrap(f"Remedy: {code.remedy}", WIDTH - 2)
    return "\n  ".join([name, *paragraphs])


def _first_sentence(text: str) -> str:
    return text.partition(". ")[0].removesuffix(".") + "."


def page() -> str:
    lines = [_INTRODUCTION]
    for family, entries in itertools.groupby(CODES.items(), lambda e: e[0].partition(".")[0]):
        lines += [f"## {family}", ""]
        lines += [f"- `{name}`: {_first_sentence(code.meaning)}" for name, code in entries] + [""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
