"""YAML as a tree that remembers its line numbers and its repeated keys."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_MOST_VALUES = 10_000  # aliases can describe billions of values in a few lines


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads `2e-4` as text, `010` as eight and `2024-01-05` as a date. People do not."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: _decimal(node.value))


def _decimal(text: str) -> int | str:
    try:
        return int(text)
    except ValueError:
        return text


class Entry(NamedTuple):
    key: str
    line: int
    value: yaml.Node
    repeats: int | None  # the line where the same key first stood


def parse(text: str) -> yaml.Node | None:
    node: yaml.Node | None = yaml.compose(text, _Loader)
    return node


def explain(error: yaml.MarkedYAMLError) -> tuple[str, str, int | None]:
    """A syntax error's cause, remedy and line."""
    problem = error.problem or "invalid YAML"
    # For an unclosed quote or bracket, or a missing colon, the place to look is where it began.
    began = error.context_mark if re.search("flow|quoted|simple key", error.context or "") else None
    mark = began or error.problem_mark
    line = mark.line + 1 if mark else None
    if r"'\t'" in problem:
        return "a tab is used to indent", "indent with spaces", line
    return problem, "check the indentation, colons, quotes and brackets there", line


def is_null(node: yaml.Node) -> bool:
    return node.tag == _NULL


def entries(node: yaml.Node | None) -> Iterator[Entry]:
    if not isinstance(node, yaml.MappingNode):
        return
    first_lines: dict[str, int] = {}
    for key, value in node.value:
        if key.tag != _MERGE:
            name = key.value if isinstance(key, yaml.ScalarNode) else "(a list or mapping)"
            yield Entry(name, key.start_mark.line + 1, value, first_lines.get(name))
            first_lines.setdefault(name, key.start_mark.line + 1)
    for key, value in node.value:
        if key.tag == _MERGE and value is not node:
            yield from (entry for entry in entries(value) if entry.key not in first_lines)


def value_of(node: yaml.Node) -> Any:
    pending, seen = [node], 0
    while pending:
        seen += 1
        if seen > _MOST_VALUES:
            raise ValueError("too many values")
        current = pending.pop()
        if isinstance(current, yaml.SequenceNode):
            pending += current.value
        elif isinstance(current, yaml.MappingNode):
            pending += (part for pair in current.value for part in pair)
    return _Loader("").construct_object(node, deep=True)
