"""Reading a recipe, and finding all that is wrong with it in one pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from gpuready.base.commands import command, short_path
from gpuready.base.errors import UserError
from gpuready.base.suggestions import closest, suggest
from gpuready.findings import Finding, Place, failed
from gpuready.findings.codes import CODES, is_misspelt
from gpuready.recipe import document
from gpuready.recipe.library_keys import instead_of, library_of, other_trainers_for
from gpuready.recipe.overrides import apply
from gpuready.recipe.schema import Env, Recipe
from gpuready.recipe.synonyms import synonym
from gpuready.recipe.wording import expectation, section_of

OURS = "gpuready"
_SCRIPTS = {
    ".py": ("a Python script", ["python"]),
    ".ipynb": ("a notebook", []),
    ".sh": ("a shell script", ["bash"]),
}
_SECTIONS = ("model", "data", "lora", "training", "env", "engine")
_ALL_KEYS = [
    f"{section.name}.{key}"
    for section in msgspec.structs.fields(Recipe)
    if (kind := section_of(section.type))
    for key in kind.__struct_fields__
]
_NOT_TYPOS = ("dataset", "datasets")


@dataclass(frozen=True)
class Loaded:
    path: Path
    recipe: Recipe | None  # None whenever there are problems
    problems: tuple[Finding, ...]
    lines: dict[str, Place]  # of each key that is set: its line, or its --set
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


def load(
    path: Path, trainer: str | None = None, overrides: Sequence[str] = ()
) -> Loaded | document.Document:
    """A file that is not a recipe comes back as its values, for another trainer to claim.

    One that no trainer could read is a recipe with that one problem.
    """
    if path.suffix in _SCRIPTS:
        kind, runner = _SCRIPTS[path.suffix]
        detail = f"{short_path(path)} is {kind}, and --config takes only config files"
        example = command("preflight", "--", *runner, short_path(path))
        fix = f"put it after -- in place of --config, as in `{example}`"
        return _refused(path, failed("config.not-training", detail, fix, [Place.of(path)]))
    try:
        written = document.read(path)
    except document.Unreadable as error:
        where = [Place.of(path, error.line)]
        return _refused(path, failed("config.syntax", error.detail, error.fix, where))
    content = apply(written, overrides)
    is_recipe = trainer == OURS if trainer else _is_recipe(written.value or content.value)
    return _load(path, content) if is_recipe else content


def _is_recipe(values: Any) -> bool:
    """What is not even a mapping is left to the recipe's reader to explain."""
    if not isinstance(values, dict):
        return True
    # Other trainers' files have an `env` too, and a `model` that is a name.
    if any(isinstance(values.get(section), dict) for section in _SECTIONS[:4]):
        return True
    return all(closest(key, _SECTIONS) and key not in _NOT_TYPOS for key in values)


def _refused(path: Path, problem: Finding) -> Loaded:
    return Loaded(path, None, (problem,), {}, Env())


def _load(path: Path, content: document.Document) -> Loaded:
    reader = _Reader(path, content)
    recipe = reader.read()
    problems = sorted(reader.problems, key=lambda problem: problem.where[0].line or 0)
    keys = (key for key in Env.__struct_fields__ if f"env.{key}" in reader.values)
    env = Env(**{key: reader.values[f"env.{key}"] for key in keys})
    return Loaded(path, None if problems else recipe, tuple(problems), reader.lines, env)


def _place(path: Path, lines: dict[str, Place], key: str) -> list[Place]:
    section = lines.get(key.partition(".")[0])
    return [lines.get(key) or (section if section and section.line else Place.of(path))]


class _Reader:
    def __init__(self, path: Path, content: document.Document):
        self.path = path
        self.problems: list[Finding] = []
        self.lines: dict[str, Place] = {}
        self.values: dict[str, Any] = {}
        self._document = content

    def read(self) -> Recipe | None:
        for problem in self._document.problems:
            place = Place.of(self.path, problem.line)
            self._report(problem.kind, "", problem.detail, problem.fix, place)
        recipe: Recipe | None = self._section(self._document.value, Recipe, ())
        for key, detail, fix in _conflicts(self.values):
            self._report("bad-value", key, detail, fix)
        return recipe

    def _report(self, code: str, key: str, detail: str, fix: str, at: Place | None = None) -> None:
        where = [at] if at else _place(self.path, self.lines, key)
        self.problems.append(failed(f"config.{code}", detail, fix, where))

    def _section(self, written: Any, kind: type[msgspec.Struct], path: document.KeyPath) -> Any:
        name = document.dotted(path)
        if not isinstance(written, dict | None):
            detail = f"{name or 'the recipe'} must hold `key: value` lines"
            self._report("bad-value", name, detail, "indent its keys beneath it")
            return None
        fields = {field.name: field for field in msgspec.structs.fields(kind)}
        problems_before = len(self.problems)
        values: dict[str, Any] = {}
        misspelt = set()
        for key, value in (written or {}).items():
            dotted = document.dotted((*path, key))
            place = self._document.place(self.path, *path, key)
            if key in fields:
                self.lines[dotted] = place
                values[key] = self._value(value, fields[key], (*path, key))
            else:
                misspelt.add(closest(key, fields))
                self._report("unknown-key", dotted, *_unknown(dotted, key, value, fields), place)
        for field in fields.values():
            if field.required and field.name not in values and field.name not in misspelt:
                dotted = document.dotted((*path, field.name))
                if section := section_of(field.type):
                    self._section(None, section, (*path, field.name))
                else:
                    self._report("bad-value", name, f"{dotted} is missing", f"add {dotted}")
        return kind(**values) if len(self.problems) == problems_before else None

    def _value(self, value: Any, field: msgspec.structs.FieldInfo, path: document.KeyPath) -> Any:
        if section := section_of(field.type):
            absent = value is None and field.default is None
            return None if absent else self._section(value, section, path)
        if any(problem.path[: len(path)] == path for problem in self._document.problems):
            return None
        key, info = document.dotted(path), inspect.type_info(field.type)
        if isinstance(value, str) and isinstance(info, inspect.VarTupleType):
            value = [value]
        try:
            converted = msgspec.convert(value, field.type, strict=False)
            # This also refuses infinity and NaN.
            if (
                isinstance(converted, int | float)
                and not abs(converted) <= document.LARGEST_INTEGER
            ):
                raise msgspec.ValidationError
            self.values[key] = converted
        except msgspec.ValidationError:
            shown = "empty" if value is None else f"{value!r:.60}"
            detail, fix = f"{key} is {shown}", expectation(info, value)
            if isinstance(value, str) and (other := other_trainers_for(value)):
                detail, fix = f"{detail}, and {other[0]}", f"{fix}; or {other[1]}"
            self._report("bad-value", key, detail, fix)
        return self.values.get(key)


def _unknown(dotted: str, key: str, value: Any, known: dict[str, Any]) -> tuple[str, str]:
    """The detail and the remedy."""
    if homes := [name.partition(".")[0] for name in _ALL_KEYS if name.partition(".")[2] == key]:
        return f"unknown key {dotted}", f"move it under {homes[0]}"
    if other := other_trainers_for(key, value):
        return f"{dotted} is not a key of a recipe: {other[0]}", f"remove it, or {other[1]}"
    if ours := synonym(key, _ALL_KEYS):
        return f"{dotted} is another trainer's name for a setting", f"use {ours} instead"
    if library := library_of(key):
        return f"{dotted} is a setting of {library} that a recipe does not support", instead_of(key)
    return f"unknown key {dotted}", suggest(key, known)


def _conflicts(values: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Values that are each allowed, but not together or not here: key, detail and remedy."""
    if values.get("training.bf16") and values.get("training.fp16"):
        yield "training.fp16", "training.bf16 and training.fp16 are both true", "keep one of them"
    if values.get("training.warmup_steps") and values.get("training.warmup_ratio"):
        detail = "training.warmup_steps and training.warmup_ratio are both set"
        yield "training.warmup_ratio", detail, "keep one of them"
    if values.get("training.sharding") == "fsdp":
        if values.get("training.optim", "sgd") not in ("adamw_torch", "adamw_torch_fused", "sgd"):
            detail = f"{values['training.optim']} cannot step sharded weights"
            yield "training.optim", detail, "set training.optim: adamw_torch"
        for key in filter(values.get, ("lora.modules_to_save", "model.special_tokens")):
            yield key, f"{key} does not work with training.sharding", "keep one of them"
    for code in values.get("preflight.ignore", ()):
        if is_misspelt(code):
            yield "preflight.ignore", f"{code} is not a finding code", suggest(code, CODES)
