"""The finding codes in words: for `explain`, and as docs/codes.md when run as a module."""

from __future__ import annotations

import itertools

from gpuready.base.console import WIDTH, wrap
from gpuready.findings.codes import CODES, Code

_INTRODUCTION = """\
# Finding codes

Each finding names its own remedy, and `gpuready explain CODE` prints the general one. This page is
made by `python -m gpuready.findings.explain > docs/codes.md`.
"""


def describe(name: str, code: Code) -> str:
    paragraphs = wrap(code.meaning, WIDTH - 2) + wrap(f"Remedy: {code.remedy}", WIDTH - 2)
    return "\n  ".join([name, *paragraphs])


def page() -> str:
    lines = [_INTRODUCTION]
    for family, entries in itertools.groupby(CODES.items(), lambda e: e[0].partition(".")[0]):
        lines += [f"## {family}", "", "| Code | Meaning |", "|---|---|"]
        lines += [f"| `{name}` | {code.meaning} |" for name, code in entries] + [""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
