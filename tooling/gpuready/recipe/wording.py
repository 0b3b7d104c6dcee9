"""Describing the schema in plain words, for error messages."""

from __future__ import annotations

import typing
from typing import Any

from msgspec import inspect

from gpuready.base.suggestions import suggest
from gpuready.recipe.schema import Section


def section_of(annotation: Any) -> type[Section] | None:
    """The section that an annotation names, alone or as `Section | None`."""
    for candidate in (annotation, *typing.get_args(annotation)):
        if type(candidate) is type(Section) and issubclass(candidate, Section):
            return candidate
    return None


def expectation(info: inspect.Type, value: object) -> str:
    """The remedy for a value that is not of this type."""
    for option in info.types if isinstance(info, inspect.UnionType) else [info]:
        if isinstance(option, inspect.LiteralType):
            return suggest(str(value), map(str, option.values))
    return f"use {_describe(info)}"


def _describe(info: inspect.Type) -> str:
    match info:
        case inspect.Metadata(extra_json_schema={"description": str(description)}):
            return description
        case inspect.UnionType(types=types):
            return " or ".join(_describe(t) for t in types if not isinstance(t, inspect.NoneType))
        case inspect.IntType() | inspect.FloatType():
            bounds = {"at least": info.ge, "above": info.gt, "at most": info.le, "below": info.lt}
            limits = " and ".join(f"{word} {n}" for word, n in bounds.items() if n is not None)
            number = f"a {'whole ' if isinstance(info, inspect.IntType) else ''}number"
            return f"{number}, {limits}" if limits else number
        case inspect.BoolType():
            return "true or false"
        case inspect.VarTupleType(item_type=item):
            return f"a list of {_describe(item)}, in [brackets]"
        case inspect.DictType():
            return "a mapping of text, such as {a: b}"
    return "text"
