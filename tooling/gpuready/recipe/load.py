"""Reading a recipe, and finding all that is wrong with it in one pass."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import inspect

from gpuready.base import textfile
from gpuready.base.errors import UserError
from gpuready.base.suggestions import closest, suggest
from gpuready.findings import Finding, Place, failed
from gpuready.findings.codes import CODES, is_misspelt
from gpuready.recipe import document
from gpuready.recipe.schema import Env, Recipe
from gpuready.recipe.wording import expectation, section_of, sections_with_key

_MAX_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Loaded:
    path: Path
    recipe: Recipe | None  # None whenever there are problems
    problems: tuple[Finding, ...]
    lines: dict[str, int]
    env: Env  # its valid keys, so that a mistake elsewhere cannot change which Python is judged

    def place(self, key: str) -> list[Place]:
        """Where a dotted key is written, or else its section."""
        return _place(self.path, self.lines, key)

    def valid(self) -> Recipe:
        if self.recipe is None:
            listed = "".join(
                f"\n  {problem.where[0]}: {problem.detail} ({problem.fix})"
                for problem in self.problems
            )
            raise UserError(f"the recipe has errors:{listed}", "correct the lines above")
        return self.recipe


def load(path: Path) -> Loaded:
    reader = _Reader(path)
    recipe = reader.read()
    problems = sorted(reader.problems, key=lambda problem: problem.where[0].line or 0)
    keys = (key for key in Env.__struct_fields__ if f"env.{key}" in reader.values)
    env = Env(**{key: reader.values[f"env.{key}"] for key in keys})
    return Loaded(path, None if problems else recipe, tuple(problems), reader.lines, env)


def _place(path: Path, lines: dict[str, int], key: str) -> list[Place]:
    return [Place.of(path, lines.get(key) or lines.get(key.partition(".")[0]))]


class _Reader:
    def __init__(self, path: Path):
        self.path = path
        self.problems: list[Finding] = []
        self.lines: dict[str, int] = {}
        self.values: dict[str, Any] = {}

    def read(self) -> Recipe | None:
        root = self._parse()
        if self.problems:
            return None
        recipe: Recipe | None = self._section(root, Recipe, "")
        for key, detail, fix in _conflicts(self.values):
            self._report("bad-value", key, detail, fix)
        return recipe

    def _parse(self) -> yaml.Node | None:
        line: int | None = None
        try:
            with textfile.open_text(self.path) as file:
                text = file.read(_MAX_CHARACTERS + 1)
            if len(text) > _MAX_CHARACTERS:
                raise ValueError("a recipe is under a megabyte, and this file is not")
            for line, content in enumerate(text.split("\n"), 1):  # noqa: B007
                if problem := textfile.undecoded(content):
                    raise ValueError(problem)
            return document.parse(text)
        except yaml.MarkedYAMLError as error:
            detail, fix, line = document.explain(error)
        except (yaml.YAMLError, ValueError) as error:
            detail, fix = str(error).partition("\n")[0], "save the recipe as UTF-8 YAML text"
        except RecursionError:
            detail, fix, line = "nested too deeply", "a recipe needs three levels at most", None
        self.problems.append(failed("config.syntax", detail, fix, [Place.of(self.path, line)]))
        return None

    def _report(self, code: str, key: str, detail: str, fix: str, line: int | None = None) -> None:
        where = [Place.of(self.path, line)] if line else _place(self.path, self.lines, key)
        self.problems.append(failed(f"config.{code}", detail, fix, where))

    def _section(self, node: yaml.Node | None, kind: type[msgspec.Struct], name: str) -> Any:
        if (
            node is not None
            and not document.is_null(node)
            and not isinstance(node, yaml.MappingNode)
        ):
            detail = f"{name or 'the recipe'} must hold `key: value` lines"
            self._report("bad-value", name, detail, "indent its keys beneath it")
            return None
        fields = {field.name: field for field in msgspec.structs.fields(kind)}
        problems_before = len(self.problems)
        values: dict[str, Any] = {}
        misspelt = set()
        for key, line, value, repeats in document.entries(node):
            dotted = f"{name}.{key}" if name else key
            if repeats:
                detail = f"{dotted} is set on line {repeats} and again on line {line}"
                self._report("duplicate-key", dotted, detail, "keep one of the two", line)
            elif key not in fields:
                misspelt.add(closest(key, fields))
                self._report(
                    "unknown-key", dotted, f"unknown key {dotted}", _hint(key, fields), line
                )
            else:
                self.lines[dotted] = line
                values[key] = self._value(value, fields[key], dotted)
        for field in fields.values():
            if field.required and field.name not in values and field.name not in misspelt:
                dotted = f"{name}.{field.name}" if name else field.name
                if section := section_of(field.type):
                    self._section(None, section, dotted)
                else:
                    self._report("bad-value", name, f"{dotted} is missing", f"add {dotted}")
        return kind(**values) if len(self.problems) == problems_before else None

    def _value(self, node: yaml.Node, field: msgspec.structs.FieldInfo, key: str) -> Any:
        if section := section_of(field.type):
            absent = document.is_null(node) and field.default is None
            return None if absent else self._section(node, section, key)
        try:
            value = document.value_of(node)
        except (yaml.YAMLError, ValueError, RecursionError):
            self._report(
                "bad-value",
                key,
                f"{key} uses a YAML tag or alias that we do not read",
                "write the value out",
            )
            return None
        info = inspect.type_info(field.type)
        if isinstance(value, str) and isinstance(info, inspect.VarTupleType):
            value = [value]
        try:
            converted = msgspec.convert(value, field.type, strict=False)
            if isinstance(converted, float) and not math.isfinite(converted):
                raise msgspec.ValidationError
            self.values[key] = converted
        except msgspec.ValidationError:
            shown = "empty" if value is None else f"{value!r:.60}"
            self._report("bad-value", key, f"{key} is {shown}", expectation(info, value))
        return self.values.get(key)


def _hint(key: str, known: dict[str, Any]) -> str:
    if homes := sections_with_key(key):
        return f"move it under {homes[0]}"
    return suggest(key, known)


def _conflicts(values: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Values that are each allowed, but not together or not here: key, detail and remedy."""
    if values.get("training.bf16") and values.get("training.fp16"):
        yield "training.fp16", "training.bf16 and training.fp16 are both true", "keep one of them"
    if values.get("training.warmup_steps") and values.get("training.warmup_ratio"):
        detail = "training.warmup_steps and training.warmup_ratio are both set"
        yield "training.warmup_ratio", detail, "keep one of them"
    for code in values.get("preflight.ignore", ()):
        if is_misspelt(code):
            yield "preflight.ignore", f"{code} is not a finding code", suggest(code, CODES)
