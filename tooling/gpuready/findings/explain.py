"""The finding codes in words: for `explain`, and as docs/codes.md when run as a module."""

from __future__ import annotations

import itertools

from gpuready.base.console import WIDTH, wrap
from gpuready.findings.codes import CODES, Code

_INTRODUCTION = """\
# Finding codes

`invoke explain CODE` prints an entry. This page is generated from the table that the checks use:
`python -m gpuready.findings.explain > docs/codes.md`.
"""


def describe(name: str, code: Code) -> str:
    paragraphs = wrap(code.meaning, WIDTH - 2) + wrap(f"Remedy: {code.remedy}", WIDTH - 2)
    return "\n  ".join([name, *paragraphs])


def page() -> str:
    lines = [_INTRODUCTION]
    for family, entries in itertools.groupby(CODES.items(), lambda e: e[0].partition(".")[0]):
        lines += [f"## {family}", "", "| Code | Meaning | Remedy |", "|---|---|---|"]
        lines += [f"| `{name}` | {code.meaning} | {code.remedy} |" for name, code in entries] + [""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
