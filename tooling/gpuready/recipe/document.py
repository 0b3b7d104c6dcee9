"""A YAML file as plain values, with the line of each key and list item. It knows no schema."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from gpuready.base import textfile
from gpuready.findings import Place

# The way to a value, such as ("datasets", 0, "path"). Keys are always text.
KeyPath = tuple[str | int, ...]

MOST_CHARACTERS = 1_000_000
MOST_VALUES = 20_000  # with aliases written out: a few lines of them can describe billions
MOST_LEVELS = 50
LARGEST_INTEGER = 2**63 - 1

_YAML = "tag:yaml.org,2002:"
_MERGE = f"{_YAML}merge"
_Pairs = dict[str, tuple[int, yaml.Node]]  # each key's line and value


class Unreadable(Exception):
    """The file as a whole cannot be read."""

    def __init__(self, detail: str, fix: str, line: int | None = None):
        super().__init__(detail)
        self.detail, self.fix, self.line = detail, fix, line


class Problem(NamedTuple):
    """A fault in one place. A repeated key keeps its last value, and a bad value reads as None."""

    kind: Literal["duplicate-key", "bad-value"]
    path: KeyPath
    line: int
    detail: str
    fix: str


@dataclass(frozen=True)
class Document:
    value: Any  # dicts, lists, text, numbers, booleans and None
    lines: dict[KeyPath, int]  # for a merged key or within an alias, where it is written out
    problems: tuple[Problem, ...]
    overridden: tuple[KeyPath, ...] = ()  # by --set, in the order given

    def line(self, *path: str | int) -> int | None:
        """Where that value is, or else the nearest one that would hold it."""
        holders = (path[:length] for length in range(len(path), 0, -1))
        return next((self.lines[holder] for holder in holders if holder in self.lines), None)

    def place(self, file: Path, *path: str | int) -> Place:
        """Its line, or the flag that set it."""
        for key in reversed(self.overridden):
            made_for_it = path and key[: len(path)] == path and path not in self.lines
            if made_for_it or path[: len(key)] == key:
                return Place(f"--set {dotted(key)}")
        return Place.of(file, self.line(*path))


def dotted(path: KeyPath) -> str:
    """As in `datasets[0].path`."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in path)
    return "".join(parts).removeprefix(".")


def read(path: Path, *, only_utf8: bool = False) -> Document:
    try:
        text = textfile.read_text(path, MOST_CHARACTERS + 1, only_utf8=only_utf8)
    except textfile.NotText as error:
        raise Unreadable(error.reason, error.remedy, error.line) from error
    except EOFError as error:
        raise Unreadable(str(error), "save the file as UTF-8 YAML text") from error
    if len(text) > MOST_CHARACTERS:
        raise Unreadable("a config is under a megabyte, and this file is not", "name a YAML config")
    lines = dict(enumerate(text.split("\n"), 1))
    try:
        content = parse(text)
    except Unreadable as error:
        # YAML may notice a line or two late.
        near = range(error.line - 2, error.line + 2) if error.line else ()
        raise _pasted(lines, (1, *near)) or error from None
    # Indented with no-break spaces, a key is no error to YAML: it moves out, under another name.
    odd = [line for key, line in content.lines.items() if "\xa0" in str(key[-1])]
    if pasted := _pasted(lines, lines if isinstance(content.value, str) else odd):
        raise pasted
    return content


def parse(text: str) -> Document:
    try:
        root = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise _explain(error) from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        detail = str(error).partition("\n")[0]
        raise Unreadable(detail, "save the file as UTF-8 YAML text") from error
    walk = _Walk()
    value = None if root is None else walk.value(root, ())
    return Document(value, walk.lines, tuple(walk.problems))


def _pasted(lines: dict[int, str], suspects: Iterable[int]) -> Unreadable | None:
    """What a web page or a chat leaves in a config that was copied from it."""
    for line in suspects:
        if (content := lines.get(line, "")).startswith("```"):
            return Unreadable("this is Markdown's code fence", "remove the ``` lines", line)
        if re.match(r" *(- +)?([\w.]+:|-)?\xa0", content):
            fix = "replace each one with a plain space"
            return Unreadable("a no-break space (U+00A0) stands for a space", fix, line)
    return None


def _explain(error: yaml.MarkedYAMLError) -> Unreadable:
    problem = error.problem or "invalid YAML"
    # For an unclosed quote or bracket, or a missing colon, the place to look is where it began.
    began = error.context_mark if re.search("flow|quoted|simple key", error.context or "") else None
    mark = began or error.problem_mark
    line = mark.line + 1 if mark else None
    if r"'\t'" in problem:
        return Unreadable("a tab is used to indent", "indent with spaces", line)
    if "single document" in (error.context or ""):
        return Unreadable("a second document begins here", "keep one, and remove the ---", line)
    return Unreadable(problem, "check the indentation, colons, quotes and brackets there", line)


def _require_within_limits(values: int, levels: int, line: int) -> None:
    if values > MOST_VALUES:
        detail = f"the file has over {MOST_VALUES:,} keys and values, counting what aliases repeat"
        raise Unreadable(detail, "remove the longest lists and the nested aliases", line)
    if levels > MOST_LEVELS:
        detail = f"values or merges are nested over {MOST_LEVELS} levels deep"
        raise Unreadable(detail, "write them out with less nesting", line)


class _Loader(yaml.SafeLoader):
    """Counts as it goes, since PyYAML takes half a minute over a megabyte of short values."""

    _values = _levels = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self._values += 1
        self._levels += 1
        _require_within_limits(self._values, self._levels, self.line + 1)
        node = super().compose_node(parent, index)
        self._levels -= 1
        return node


# YAML 1.1 reads `2e-4` as text, `010` as eight and `2024-01-05` as a date. People do not.
_Loader.add_implicit_resolver(
    f"{_YAML}float", re.compile(r"^[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_SCALARS = yaml.constructor.SafeConstructor()


class _BadValue(Exception):
    """What is wrong with it, and the remedy."""


def _scalar(node: yaml.ScalarNode) -> Any:
    text: str = node.value
    kind = node.tag.removeprefix(_YAML)
    if kind == "null":
        return None
    if kind == "bool" and text.lower() in _SCALARS.bool_values:
        return _SCALARS.construct_yaml_bool(node)
    if kind == "int" and re.fullmatch(r"[-+]?\d+(_\d+)*", text):
        if len(text) > 100 or abs(int(text)) > LARGEST_INTEGER:
            raise _BadValue(
                "is too large a number", "use one below 2^63, or quote it if it is text"
            )
        return int(text)
    if kind == "float":
        try:
            return _SCALARS.construct_yaml_float(node)
        except (ValueError, OverflowError, IndexError):
            return _text(text)
    if kind in ("str", "int", "bool", "timestamp", "value", "merge"):
        return _text(text)
    raise _BadValue(f"has the YAML tag {node.tag}, which we do not read", "write the value out")


def _text(text: str) -> str:
    """JSON escapes an emoji as two halves, which PyYAML leaves apart."""
    joined = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    if re.search("[\0\ud800-\udfff]", joined):
        raise _BadValue("holds an escape that is not text", "write it in 'single quotes'")
    return joined


class _Walk:
    def __init__(self) -> None:
        self.lines: dict[KeyPath, int] = {}
        self.problems: list[Problem] = []
        self._holders: list[yaml.Node] = []
        self._merging: list[yaml.Node] = []
        self._pairs: dict[yaml.Node, _Pairs] = {}
        self._count = 0

    def value(self, node: yaml.Node, path: KeyPath) -> Any:
        line = self.lines.get(path, 1)
        self._spend(1, len(path), line)
        try:
            if node in self._holders:
                raise _BadValue("is an alias of something that holds it", "write the value out")
            if isinstance(node, yaml.ScalarNode):
                return _scalar(node)
            return self._collection(node, path)
        except _BadValue as error:
            detail, fix = error.args
            detail = f"{dotted(path) or 'the file'} {detail}"
            self.problems.append(Problem("bad-value", path, line, detail, fix))
            return None

    def _collection(self, node: yaml.Node, path: KeyPath) -> Any:
        children: dict[Any, tuple[int, yaml.Node]]
        if node.tag == f"{_YAML}map" and isinstance(node, yaml.MappingNode):
            children = self._pairs_of(node, path)
        elif node.tag == f"{_YAML}seq" and isinstance(node, yaml.SequenceNode):
            children = {index: (_line(item), item) for index, item in enumerate(node.value)}
        else:
            raise _BadValue(f"has the YAML tag {node.tag}, which we do not read", "write it out")
        self.lines |= {(*path, key): line for key, (line, _) in children.items()}
        self._holders.append(node)
        values = {key: self.value(child, (*path, key)) for key, (_, child) in children.items()}
        self._holders.pop()
        return values if isinstance(node, yaml.MappingNode) else list(values.values())

    def _pairs_of(self, node: yaml.MappingNode, path: KeyPath) -> _Pairs:
        """A mapping's own keys win, then a later `<<`, then the first of a list."""
        if node in self._pairs:
            return self._pairs[node]
        own: _Pairs = {}
        merged: _Pairs = {}
        self._merging.append(node)
        for key, value in node.value:
            if key.tag == _MERGE:
                sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for source in reversed(sources):
                    merged |= self._merged(source, path, _line(key))
                continue
            name = key.value if isinstance(key, yaml.ScalarNode) else "(a list or mapping)"
            if name in own:
                place, line = (*path, name), _line(key)
                detail = f"{dotted(place)} is set on line {own[name][0]} and again on line {line}"
                self.problems.append(
                    Problem("duplicate-key", place, line, detail, "keep one of the two")
                )
            own[name] = _line(key), value
        self._merging.pop()
        self._pairs[node] = merged | own
        return self._pairs[node]

    def _merged(self, source: yaml.Node, path: KeyPath, line: int) -> _Pairs:
        if source is self._merging[-1]:
            return {}
        if source in self._merging:
            raise Unreadable("this merge includes itself", "write its keys out", line)
        if not isinstance(source, yaml.MappingNode):
            fix = "write it as `<<: *name` or `<<: [*one, *other]`"
            raise Unreadable("<< can only merge mappings", fix, line)
        self._spend(0, len(self._merging), line)
        pairs = self._pairs_of(source, path)
        self._spend(len(pairs), 0, line)
        return pairs

    def _spend(self, values: int, levels: int, line: int) -> None:
        self._count += values
        _require_within_limits(self._count, levels, line)


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
