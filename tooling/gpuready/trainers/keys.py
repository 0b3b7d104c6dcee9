"""A config's keys and values, against those that its trainer takes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from gpuready.base.suggestions import closest, suggest
from gpuready.recipe.document import KeyPath, dotted
from gpuready.recipe.synonyms import NAMES, synonym
from gpuready.trainers.schema import Key, Keys, every_known_key

# Settings that went away, so that a like name would mislead.
_WITHDRAWN = ("overwrite_output_dir", "max_prompt_length", "save_safetensors", "vllm_device")
_TEXT_FOR_BOOL = ("true", "false", "yes", "no", "on", "off", "0", "1")


class Misfit(NamedTuple):
    kind: Literal["key", "value"]
    path: KeyPath
    value: Any
    fix: str | None  # None for an unknown key that resembles no other

    @property
    def key(self) -> str:
        return dotted(self.path)


def misfits(
    values: dict[str, Any], keys: Keys, *, check_types: bool, path: KeyPath = ()
) -> Iterator[Misfit]:
    for name, value in values.items():
        place = (*path, name)
        # FSDP's options may all be written with this prefix.
        key = keys.get(name) or (keys.get(name.removeprefix("fsdp_")) if path else None)
        if key is None:
            yield Misfit("key", place, value, _other_name(name, keys))
        elif fix := _expected(value, key, check_types):
            yield Misfit("value", place, value, fix)
        elif key.section:
            items = enumerate(value) if isinstance(value, list) else [(None, value)]
            for index, item in items:
                inner = place if index is None else (*place, index)
                if isinstance(item, dict):
                    yield from misfits(item, key.section, check_types=False, path=inner)


def _other_name(name: str, keys: Keys) -> str | None:
    """A real name is no typo: `use_lora` resembles `use_rslora`, and means something else."""
    if name == "warmup_ratio" and "warmup_steps" in keys:
        return "rename it to warmup_steps, which takes a ratio too"
    if own := synonym(name, keys):
        return f"write {own} instead" if ":" in own else f"rename it to {own}"
    if name in _WITHDRAWN:
        return "remove it: that setting has gone"
    if name in NAMES or name in every_known_key() or not (match := closest(name, [*keys, *NAMES])):
        return None
    return f"did you mean {match}?" if match in keys else _other_name(match, keys)


def _expected(value: Any, key: Key, check_types: bool) -> str | None:
    """The remedy, if the key does not take this value."""
    if value is None or value in key.choices or "any" in key.kinds:
        return None
    if key.choices and "str" not in key.kinds and not _is_one_of(value, key.kinds):
        if value is False and "no" in key.choices:
            return 'write "no" in quotes, since YAML reads a bare no as false'
        return suggest(str(value), [*key.choices, *(["true", "false"] * ("bool" in key.kinds))])
    if not check_types or _is_one_of(value, key.kinds):
        return None
    if value is False and key.kinds == ["str"]:
        return "put it in quotes, since YAML reads a bare no or off as false"
    words = {"bool": "true or false", "int": "a whole number", "float": "a number", "str": "text"}
    words |= {"list": "a list, in [brackets]", "dict": "`key: value` lines"}
    return f"use {' or '.join(words[kind] for kind in key.kinds)}"


def _is_one_of(value: Any, kinds: list[str]) -> bool:
    """As leniently as pydantic takes it."""
    if isinstance(value, list | dict):
        return type(value).__name__ in kinds
    if isinstance(value, str) and "str" in kinds:
        return True
    if "bool" in kinds and str(value).lower() in _TEXT_FOR_BOOL:
        return True
    try:
        number = float(value)
    except ValueError:
        return False
    return "float" in kinds or ("int" in kinds and number.is_integer())
