"""A log's lines, without what launchers, schedulers and progress bars put around them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpuready.findings.logs.excerpts import Block

_LONGEST = 3000  # characters of a line's start and of its end that are read
_BAR = r"[^|]{0,60}?\d{1,3}%\|[^|]{0,300}\| {0,3}[\d.kMG]{1,9}/[\d.kMG]{1,9} \[[^\]]{0,200}\]"
_PREFIX = re.compile(
    r"\[(?:rank|default|trainer) ?(?P<rank>\d{1,5})\](?::|(?= \S))"
    r"|\[\d{1,3},(?P<mpi>\d{1,5})\]<std(?:out|err)>:"
    r"| {0,4}(?P<task>\d{1,4}):(?= |$)"  # srun --label
    r"|\[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,18}(?:Z|[+-][\d:]{4,5})?\]?(?= |$)(?: std(?:out|err) [FP])?"
    r"|\([\w, =]{0,60}pid=\d{1,9}[^)]{0,40}\)"  # Ray and SkyPilot
    r"|[a-z][\w.-]{0,40}\d {1,20}\|"  # docker compose
    r"|(?:\d{1,3}(?:\.\d{1,3}){3}|(?:node|worker|gpu|host)[\w.-]{0,30}\d):(?= )"  # pdsh
    r"| {2,12}[|+](?= )"  # an exception group
    rf"|{_BAR}(?= {{0,200}}\S)"
)
# Where the lines began, in a traceback that was pasted or logged as one line.
_SEAM = re.compile(
    r'(?<=\S)(?= {1,9}File "[^"]{1,400}", line \d)'
    r"|(?<!raise)(?<!except) "
    r"(?=(?:\w{1,60}\.){0,9}[A-Z]\w{0,60}(?:Error|Exception|Interrupt)(?::|$)"
    r"|Traceback \(most|During handling of|The above exception)"
)
_RANK = re.compile(r"(?:\[Rank|\bRank|local_rank:) (\d{1,5})\b")
_TIME = re.compile(r"(?:\b[EWI]|\d{4}-)(\d\d)-?(\d\d)[T ](\d\d:\d\d:\d\d)")


class Line(NamedTuple):
    number: int
    text: str  # with its indentation
    whole: str  # with its prefixes too
    rank: int | None  # of the process that printed it
    after_gap: bool = False

    @property
    def named_rank(self) -> int | None:
        """A launcher's line is about a rank, without being its output."""
        named = _RANK.search(self.text)
        return int(named[1]) if named and self.rank is None else self.rank

    @property
    def time(self) -> str | None:
        found = _TIME.search(self.whole)
        return found and "".join(found.groups())


def lines_of(blocks: Iterable[Block], rank: int | None = None) -> Iterator[Line]:
    """What a carriage return overwrote is a line too, under the same number."""
    expected = 0
    for block in blocks:
        after_gap, expected = block.number != expected, block.number + 1
        text = block.text.decode("utf-8-sig", errors="replace")
        for number, line in enumerate(text.split("\n"), block.line):
            for part in filter(str.strip, _parts(line)):
                if len(part) > 2 * _LONGEST:
                    part = f"{part[:_LONGEST]} ... {part[-_LONGEST:]}"
                yield _line(number, part.rstrip(), rank, after_gap)
                after_gap = False


def _parts(line: str) -> Iterator[str]:
    for part in line.split("\r"):
        if "most recent call last" not in part or ", line " not in part:
            yield part
        elif "\\n " in part:  # inside a string of JSON or Python
            yield from part.replace('\\"', '"').replace("\\'", "'").split("\\n")
        else:
            yield from _SEAM.split(part)


def _line(number: int, whole: str, rank: int | None, after_gap: bool) -> Line:
    text = whole
    while prefix := _PREFIX.match(text):
        text = text[prefix.end() :].removeprefix(" ")
        if prefix.lastgroup:
            rank = int(prefix[prefix.lastgroup])
    return Line(number, text, whole, rank, after_gap)
