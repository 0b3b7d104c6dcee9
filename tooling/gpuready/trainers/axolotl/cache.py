"""The prepared rows that axolotl loads. It names them for its settings, and not for the data."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

from gpuready.plan.run_plan import Setting
from gpuready.trainers.config_file import ConfigFile

_KEYS = (
    "added_tokens_overrides", "chat_template", "chat_template_jinja", "chat_template_kwargs",
    "default_system_message", "eot_tokens", "sample_packing_bin_size", "sample_packing_group_size",
    "sample_packing_sequentially", "special_tokens", "train_on_inputs",
)  # fmt: skip
_DATASET_KEYS = (
    "chat_template", "chat_template_jinja", "data_files", "drop_system_message", "ds_type", "field",
    "field_human", "field_messages", "field_model", "field_thinking", "field_tools", "input_format",
    "input_transform", "message_field_training", "message_field_training_detail",
    "message_property_mappings", "name", "preprocess_shards", "revision", "roles", "roles_to_train",
    "shards_idx", "split_thinking", "template_thinking_key", "train_on_eos", "train_on_eot",
)  # fmt: skip
_PAIR_KEYS = ("data_files", "revision", "field_messages", "field_chosen", "field_rejected")
_DEFAULTS = {"sample_packing_bin_size": 200, "sample_packing_group_size": 100000}


def prepared_rows(file: ConfigFile, is_known_release: bool) -> Setting[Path | None] | None:
    path = file.get("dataset_prepared_path", str, "")
    parent, values = file.resolve(path.value or "last_run_prepared"), file.values
    datasets = values.get("datasets")
    if values.get("skip_prepare_dataset") or not any(parent.glob("*/*")):
        return None
    if not isinstance(datasets, list) or not all(isinstance(entry, dict) for entry in datasets):
        return None
    if any((folder := parent / _name(values)).glob("*")):
        return path.to(folder)
    is_sure = is_known_release and all(isinstance(d.get("type"), str) for d in datasets)
    return None if is_sure else path.to(None)


def _name(values: dict[str, Any]) -> str:
    get, datasets = values.get, values["datasets"]
    tokenizer = get("tokenizer_config") or get("base_model_config") or get("base_model")
    if isinstance(overrides := get("added_tokens_overrides"), dict) and overrides:
        pairs = ",".join(f"{number}={text}" for number, text in sorted(overrides.items()))
        tokenizer = f"{tokenizer}+overrides:{pairs}"
    packs, packs_eval = get("sample_packing"), get("eval_sample_packing")
    if packs and packs_eval is None and not get("eval_table_size"):
        packs_eval = True
    extras = [{"id": _identity(entry), "extra": _extra(entry, values)} for entry in datasets]
    extras = sorted((entry for entry in extras if entry["extra"]), key=_json)
    text = (
        f"{get('sequence_len', 512)}@{packs}@{packs_eval}@{get('group_by_length')}"
        f"@{get('kd_temperature') or 1.0}@{get('dataset_exact_deduplication') or False}"
        f"|{'|'.join(sorted(map(_identity, datasets)))}|{tokenizer}"
        f"|{_json(_chosen({'cfg': _chosen(_DEFAULTS | values, _KEYS), 'datasets': extras}))}"
    )
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def _identity(entry: dict[str, Any]) -> str:
    parts = [entry.get(key) for key in ("path", "type", "shards", "conversation", "split")]
    return ":".join(map(str, (*parts, entry.get("temperature") or 1.0)))


def _extra(entry: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """A dataset's settings, with the defaults that its schema fills in."""
    if values.get("rl") in ("dpo", "ipo", "simpo", "kto"):
        return _chosen(entry, _PAIR_KEYS)
    fields = {name: entry.get(f"message_field_{name}") or name for name in ("role", "content")}
    named = entry.get("message_property_mappings")
    filled = {"message_property_mappings": fields | (named if isinstance(named, dict) else {})}
    default = "jinja" if entry.get("chat_template_jinja") else None
    default = "tokenizer_default" if entry.get("type") == "chat_template" else default
    return _chosen(
        entry | filled | {"chat_template": entry.get("chat_template") or default}, _DATASET_KEYS
    )


def _chosen(values: dict[str, Any], keys: Any = None) -> dict[str, Any]:
    pairs = ((key, values.get(key)) for key in keys or values)
    return {
        key: value for key, value in pairs if value is not False and value not in (None, {}, [])
    }


def _json(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=str)
