"""Trying a source's first records, and proposing columns for a layout that we do not know."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuready.data.conversation import is_document
from gpuready.data.formats import Columns, UnknownLayout
from gpuready.data.readers import is_plain_text
from gpuready.data.record import BadFile, BadRow, UnknownColumns
from gpuready.data.sources import Source, hub_name, open_source
from gpuready.project import Project
from gpuready.recipe.schema import Data

_RECORDS_TRIED = 100
_PROMPTS = (
    "prompt", "instruction", "question", "query", "problem", "user", "human", "request", "input",
    "q", "src", "text",
)  # fmt: skip
_COMPLETIONS = (
    "completion", "response", "answer", "reply", "solution", "assistant", "output", "target", "a",
    "tgt", "summary", "label",
)  # fmt: skip
_METADATA = ("id", "idx", "index", "uuid", "url", "date", "source", "category", "lang", "language")


class Trial(NamedTuple):
    problem: BadFile | None  # None if most of the records tried are usable
    unknown_fields: Sequence[str] = ()  # if the problem is that no layout has them


def try_source(source: Source, mapping: dict[str, str]) -> Trial:
    given, problems, tried = Columns(mapping), [], 0
    try:
        for path, record in itertools.islice(source.records(given), _RECORDS_TRIED):
            if not tried:
                columns = Columns() if is_plain_text(path, given) else given
            tried += 1
            try:
                columns.convert_record(record)
            except BadRow as error:
                problems.append((path, record.line, error))
    except BadFile as error:
        return Trial(error, _mappable(error.names) if isinstance(error, UnknownColumns) else ())
    # One row of another kind of data shows what the file is. A few broken rows do not.
    telling = [p for p in problems if p[2].fix and not isinstance(p[2], UnknownLayout)]
    if not telling and len(problems) <= tried / 2:
        return Trial(None)
    path, line, first = (telling or problems)[0]
    names = _mappable(first.names) if isinstance(first, UnknownLayout) else ()
    return Trial(BadFile(path, line, first.reason, first.fix or "correct those rows"), names)


def begin_with_documents(project: Project, data: Data) -> bool:
    """Whether each source that is yet to be prepared begins as plain text. The Hub is not asked."""
    columns = Columns(data.columns)

    def is_text(name: str) -> bool:
        if hub_name(name, project.root):
            return "text" in data.columns
        for path, record in open_source(project, name).records(columns):
            with contextlib.suppress(BadRow):
                return is_plain_text(path, columns) or is_document(columns.convert_record(record))
            break
        return False

    return bool(data.sources) and all(map(is_text, data.sources))


def _mappable(names: Sequence[str]) -> Sequence[str]:
    """Tokens, lone messages and preference pairs need more than a mapping."""
    return () if {"input_ids", "role", "rejected"}.intersection(names) else names


def guess_columns(sources: Sequence[Source], names: Sequence[str]) -> dict[str, str]:
    """A mapping under which every source can be read; empty if none suggests itself."""
    usable = (m for m in _candidates(names) if not any(try_source(s, m).problem for s in sources))
    return next(usable, {})


def _candidates(names: Sequence[str]) -> Iterator[dict[str, str]]:
    yield from ({"messages": name} for name in names)
    rest = [name for name in names if name and name not in _METADATA and not name.endswith("_id")]
    prompt, completion = (
        next((n for word in words for n in rest if word in n.split("_")), None)
        for words in (_PROMPTS, _COMPLETIONS)
    )
    if len(rest) == 2:
        prompt = prompt or next(name for name in rest if name != completion)
        completion = completion or next(name for name in rest if name != prompt)
    if prompt and completion and prompt != completion:
        yield {"prompt": prompt, "completion": completion}
    if len(rest) == 1:
        yield {"text": rest[0]}
