"""The keys that a trainer takes, from the fields of its dataclasses or pydantic models."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import msgspec

from gpuready.trainers.source import Definition, Source

_KNOWN = Path(__file__).with_name("known")
_KINDS = {
    "bool": "bool", "int": "int", "PositiveInt": "int", "float": "float", "str": "str",
    "list": "list", "List": "list", "tuple": "list", "dict": "dict", "Dict": "dict",
}  # fmt: skip
_MOST_LEVELS = 2  # of sections within sections


class Key(msgspec.Struct, omit_defaults=True):
    kinds: list[str] = []  # what it takes beside `choices`; "any" if we cannot tell
    choices: list[str] = []
    section: dict[str, Key] = {}  # the keys of a mapping, or of each mapping in a list


Keys = dict[str, Key]


class Schema(msgspec.Struct):
    version: str
    # By the trainer's own division: a method, a layout or a plugin.
    parts: dict[str, Keys]


@cache
def known_schema(trainer: str) -> Schema:
    """Of the newest release that we know."""
    return msgspec.json.decode((_KNOWN / f"{trainer}.json").read_bytes(), type=Schema)


@cache
def every_known_key() -> set[str]:
    schemas = (known_schema(file.stem) for file in _KNOWN.glob("*.json"))
    return {name for schema in schemas for keys in schema.parts.values() for name in keys}


def keys_of(source: Source, module: str, names: Iterable[str], level: int = 0) -> Keys:
    """Of those classes and their bases. Empty if any cannot be found: a part would mislead."""
    keys: Keys = {}
    for name in names:
        if (definition := source.find_class(module, name)) is None:
            return {}
        keys |= _fields(source, definition, level)
    return keys


def listed_classes(source: Source, module: str, variable: str) -> list[str]:
    """The names in a list such as `_TRAIN_ARGS = [ModelArguments, ...]`."""
    value = source.assigned(module, variable)
    items = value.elts if isinstance(value, ast.List | ast.Tuple) else []
    return [item.id for item in items if isinstance(item, ast.Name)]


def members(source: Source, module: str, enum: str) -> list[str]:
    definition = source.find_class(module, enum)
    return _members(definition.node) if definition else []


def _members(enum: ast.ClassDef) -> list[str]:
    values = (node.value for node in enum.body if isinstance(node, ast.Assign))
    return [v.value for v in values if isinstance(v, ast.Constant) and isinstance(v.value, str)]


def _fields(source: Source, definition: Definition, level: int) -> Keys:
    module, node = definition
    keys: Keys = {}
    for base in reversed(node.bases):
        if isinstance(base, ast.Name) and base.id != "BaseModel":
            keys |= keys_of(source, module, {base.id} - {node.name}, level)
    for field in node.body:
        if not isinstance(field, ast.AnnAssign) or not isinstance(field.target, ast.Name):
            continue
        call = field.value if isinstance(field.value, ast.Call) else None
        options = {word.arg: word.value for word in call.keywords} if call else {}
        if field.target.id.startswith("_") or "init" in options:
            continue
        key = Key()
        _describe(source, module, field.annotation, key, level)
        aliases = [options[name] for name in ("alias", "validation_alias") if name in options]
        keys |= dict.fromkeys([field.target.id, *_texts(aliases)], key)
    return keys


def _texts(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def _describe(source: Source, module: str, annotation: ast.expr, key: Key, level: int) -> None:
    """Add to `key` what this annotation allows."""

    def add(*annotations: ast.expr, to: Key = key) -> None:
        for item in annotations:
            _describe(source, module, item, to, level)

    match annotation:
        case ast.Constant(value=None):
            pass
        case ast.BinOp(left=left, right=right):
            add(left, right)
        case ast.Subscript(value=ast.Name(id=generic), slice=inner):
            items = inner.elts if isinstance(inner, ast.Tuple) else [inner]
            if generic == "Literal":
                key.choices += _texts(items)
            elif generic in ("Optional", "Union", "Annotated"):
                add(*items[: 1 if generic == "Annotated" else None])
            else:
                key.kinds.append(_KINDS.get(generic, "any"))
                if _KINDS.get(generic) == "list":
                    add(*items, to=(item := Key()))
                    _merge(key.section, item.section)
        case ast.Name(id=name) if name in _KINDS:
            key.kinds.append(_KINDS[name])
        case ast.Name(id=name) if name != "Any" and (found := source.find_class(module, name)):
            bases = [ast.unparse(base) for base in found.node.bases]
            if not any(base.endswith("Enum") for base in bases):
                key.kinds.append("any")
                if level < _MOST_LEVELS:
                    _merge(key.section, _fields(source, found, level + 1))
            elif len(values := _members(found.node)) == _size(found.node):
                key.choices += values
            else:
                key.kinds.append("any")
        case _:
            key.kinds.append("any")


def _merge(keys: Keys, alternative: Keys) -> None:
    """A key of several classes in a union takes what any of them does."""
    for name, other in alternative.items():
        key = keys.setdefault(name, Key())
        key.kinds = list(dict.fromkeys(key.kinds + other.kinds))
        key.choices = list(dict.fromkeys(key.choices + other.choices))
        _merge(key.section, other.section)


def _size(enum: ast.ClassDef) -> int:
    return sum(isinstance(node, ast.Assign) for node in enum.body)
