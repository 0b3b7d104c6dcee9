"""A config's keys and values, against those that its trainer takes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from gpuready.base.suggestions import closest, suggest
from gpuready.recipe.document import KeyPath, dotted
from gpuready.trainers.schema import Key, Keys

# Older and newer names of one setting. Either is offered for the other, if the trainer has it.
_RENAMED = (
    ("torch_dtype", "dtype"), ("warmup_ratio", "warmup_steps"), ("max_seq_length", "max_length"),
    ("evaluation_strategy", "eval_strategy"), ("use_liger", "use_liger_kernel"),
    ("per_gpu_train_batch_size", "per_device_train_batch_size"), ("no_cuda", "use_cpu"),
    ("gradient_checkpointing", "activation_checkpointing"), ("adam_eps", "adam_epsilon"),
    ("dataset_text_column", "dataset_text_field"), ("train_on_split", "split"),
    ("dpo_beta", "pref_beta"), ("dpo_loss", "pref_loss"), ("dpo_ftx", "pref_ftx"),
    ("orpo_beta", "pref_beta"), ("num_layer_trainable", "freeze_trainable_layers"),
    ("name_module_trainable", "freeze_trainable_modules"), ("image_resolution", "image_max_pixels"),
    ("new_special_tokens", "add_special_tokens"), ("use_cache", "use_kv_cache"),
    ("eval_table_max_new_tokens", "generation_max_new_tokens"),
    ("relora_steps", "jagged_restart_steps"),
    ("relora_warmup_steps", "jagged_restart_warmup_steps"),
)  # fmt: skip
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
    for pair in _RENAMED:
        if name in pair and (other := pair[1 - pair.index(name)]) in keys:
            ratio = ", which takes a ratio too" if name == "warmup_ratio" else ""
            return f"rename it to {other}{ratio}"
    if name in _WITHDRAWN:
        return "remove it: that setting has gone"
    return f"did you mean {match}?" if (match := closest(name, keys)) else None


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
