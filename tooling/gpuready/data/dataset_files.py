"""Which files make up a dataset's configs and splits, by the rules that `datasets` follows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import yaml

from gpuready.base.errors import UserError
from gpuready.base.suggestions import suggest
from gpuready.data.readers import suffix_of

DataFiles = str | Sequence[Any] | Mapping[str, Any]  # globs, for the train split or by split
Glob = Callable[[str], list[str]]  # from a pattern to the sorted names of the files that match

CARD = "README.md"
# Where a dataset has several kinds of file, the commonest is its data; in a draw, the first here.
BUILDERS = {
    ".parquet": "parquet", ".arrow": "arrow", ".jsonl": "json", ".ndjson": "json", ".json": "json",
    ".csv": "csv", ".tsv": "csv", ".txt": "text",
}  # fmt: skip
_NOT_DATA = {CARD, "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_SHARD = "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*.*"
_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_IN_FOLDER_NAME = ("**/{0}/**", "**/{0}{1}*/**", "**/*{1}{0}/**", "**/*{1}{0}{1}*/**")
_IN_FILE_NAME = ("**/{0}{1}*", "**/*{1}{0}{1}*")
_SEPARATOR = "[-._ 0-9]"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)


class BadSelection(UserError):
    def __init__(self, key: str, message: str, fix: str):
        super().__init__(message, fix)
        self.key = key  # config, split or data_files


class Unsupported(UserError):
    """The dataset may be sound, but its rows are not in files that we read."""


def choose_config(name: str, card: str, config: str | None) -> dict[str, Any]:
    """That config's entry in the dataset card; empty if the card has none."""
    configs = _configs(name, card) or {"default": {}}
    if config is None:
        defaults = (
            key for key, entry in configs.items() if key == "default" or entry.get("default")
        )
        config = next(iter(configs)) if len(configs) == 1 else next(defaults, None)
    if config is None:
        raise BadSelection("config", f"{name} has several configs", suggest("", configs))
    if config not in configs:
        raise BadSelection("config", f"{name} has no config {config}", suggest(config, configs))
    return configs[config]


def _configs(name: str, card: str) -> dict[str, dict[str, Any]]:
    # Not the recipe's reader: a card with hundreds of configs is far past its limits.
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        header = yaml.load(match[1], loader) if (match := _FRONT_MATTER.match(card)) else None
    except yaml.YAMLError as error:
        problem = f"the YAML at the top of {name}'s {CARD} is broken"
        raise Unsupported(problem, "correct it, or name the data files themselves") from error
    entries = header.get("configs") if isinstance(header, dict) else None
    return {
        str(entry["config_name"]): entry | {"default": entry.get("default") in ("true", "True")}
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict) and "config_name" in entry
    }


def files_by_split(name: str, glob: Glob, data_files: DataFiles | None) -> dict[str, list[str]]:
    def matches(patterns: Sequence[str]) -> list[str]:
        found = (file for pattern in patterns for file in glob(pattern) if _wanted(file, pattern))
        return list(dict.fromkeys(found))

    if data_files is None:
        splits = _by_convention(matches)
    else:
        patterns = _patterns(name, data_files)
        if unmatched := [one for some in patterns.values() for one in some if not matches([one])]:
            problem = f"no file of {name} matches {unmatched[0]}"
            raise BadSelection("data_files", problem, "correct that pattern")
        splits = {split: matches(some) for split, some in patterns.items()}
    return {split: _of_one_kind(files) for split, files in splits.items()}


def _wanted(file: str, pattern: str) -> bool:
    """Hidden files and those about the dataset count only where they are named."""
    path, named = PurePosixPath(file), PurePosixPath(pattern).parts
    special = [part for part in path.parts if part.startswith((".", "__"))]
    return all(part in named for part in (*special, *_NOT_DATA & {path.name}))


def _patterns(name: str, data_files: DataFiles) -> dict[str, list[str]]:
    by_split: Mapping[Any, Any]
    if isinstance(data_files, Mapping):
        by_split = data_files
    elif isinstance(data_files, list) and all(isinstance(entry, dict) for entry in data_files):
        by_split = {entry.get("split", "train"): entry.get("path") for entry in data_files}
    else:
        by_split = {"train": data_files}
    lists = {str(s): list(v) if isinstance(v, list | tuple) else [v] for s, v in by_split.items()}
    if not all(isinstance(pattern, str) for some in lists.values() for pattern in some):
        problem = f"the data files of {name} are not named by text"
        raise BadSelection("data_files", problem, "name a file, a glob, or a list of them")
    return lists


def _by_convention(matches: Callable[[Sequence[str]], list[str]]) -> dict[str, list[str]]:
    def data(*patterns: str) -> list[str]:
        return [file for file in matches(patterns) if suffix_of(file) in BUILDERS]

    # As `save_to_disk` writes a dataset, and as `push_to_hub` does.
    if matches(["state.json"]) and (saved := data(f"data{_SHARD}")):
        return {"train": saved}
    shards: dict[str, list[str]] = {}
    for file in data(f"*/data{_SHARD}") if matches(["dataset_dict.json"]) else ():
        shards.setdefault(file.partition("/")[0], []).append(file)
    for file in () if shards else data(f"data/*{_SHARD}"):
        shards.setdefault(re.split(r"-\d{5}-of-", file.removeprefix("data/"))[0], []).append(file)
    if shards:
        return shards
    for forms in (_IN_FOLDER_NAME, _IN_FILE_NAME):
        named = {
            split: data(*(form.format(word, _SEPARATOR) for word in words for form in forms))
            for split, words in _KEYWORDS.items()
        }
        if any(named.values()):
            return {split: files for split, files in named.items() if files}
    return {"train": matches(["**"])}


def _of_one_kind(files: list[str]) -> list[str]:
    counts = Counter(map(suffix_of, files))
    commonest = BUILDERS[max(BUILDERS, key=counts.__getitem__)]
    return [file for file in files if BUILDERS.get(suffix_of(file)) == commonest]
