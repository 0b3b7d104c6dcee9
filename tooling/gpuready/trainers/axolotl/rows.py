"""axolotl's datasets: where they are, which type reads each, and how they are split and packed."""

from __future__ import annotations

import ast
import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuready.base.suggestions import suggest
from gpuready.data.record import Row
from gpuready.data.rows import counts, fields
from gpuready.data.rows.counts import Counts, held_out
from gpuready.data.rows.faults import Fault, Unchecked
from gpuready.data.rows.format import Format
from gpuready.data.rows.reader import Location, Selection
from gpuready.data.rows.sources import DataSource
from gpuready.data.rows.tokenizer import RowTokenizer
from gpuready.findings import Finding, failed, warned
from gpuready.plan.run_plan import RunPlan, Setting
from gpuready.trainers.axolotl import rows_pairs as pairs
from gpuready.trainers.axolotl import rows_text as text
from gpuready.trainers.axolotl.rows_base import FALLBACK, OWN_TEMPLATE, TEMPLATES_FOLDER, Entry
from gpuready.trainers.axolotl.rows_chat import Chat
from gpuready.trainers.config_file import Amount
from gpuready.trainers.config_rows import ConfigRows, locate

if TYPE_CHECKING:
    from gpuready.model.tokenizer import Tokenizer

# These three are as in `release`. An installed axolotl is asked instead.
TEMPLATES = """
    alpaca aya chatml cohere command_a command_a_rag command_a_tool_use deepseek_v2 deepseek_v3
    exaone exaone4 falcon_h1 gemma gemma3 gemma3n gemma4 gemma4_unified jamba llama3 llama3_2_vision
    llama4 llava metharme mistral_v1 mistral_v2v3 mistral_v3_tekken mistral_v7_tekken nemotron_h
    phi_3 phi_35 phi_4 pixtral qwen2_vl qwen3 qwen3_5 qwen_25
""".split()  # noqa: SIM905
STRATEGIES = """
    _synthetic alpaca_chat alpaca_instruct alpaca_w_system bradley_terry chat_template completion
    context_qa creative_acr input_output llama2_chat messages metharme orcamini pretrain pygmalion
    stepwise_supervised user_defined
""".split()  # noqa: SIM905
DPO_KEYS = "path split type data_files revision field_messages field_chosen field_rejected".split()  # noqa: SIM905
_BUILT_IN = "alpaca explainchoice concisechoice summarizetldr jeopardy oasst gpteacher reflection"
_BUILDERS = {".parquet": "parquet", ".arrow": "arrow", ".csv": "csv", ".txt": "text"}
_LOCATING = ("path", "name", "split", "revision", "data_files", "ds_type", "skip", "shards",
             "shards_idx", "preprocess_shards", "trust_remote_code")  # fmt: skip
_MAY_TRAIN_EMBEDDING = ("peft_trainable_token_indices", "lora_model_dir", "fix_untrained_tokens")
# The formats read these when they are used.
_OTHER_KEYS = """
    train_on_inputs excess_length_strategy min_sample_len eval_sequence_len eot_tokens chat_template
    chat_template_jinja chat_template_kwargs tokens special_tokens added_tokens_overrides
    tokenizer_use_mistral_common pretraining_sample_concatenation eval_sample_packing
    dataloader_drop_last dataset_prepared_path
""".split()  # noqa: SIM905


class AxolotlRows(ConfigRows):
    title, release = "axolotl", "0.19.0"

    def read_keys(self) -> None:
        file = self.file
        for key in _OTHER_KEYS:
            file[key]
        self.grows_embedding = True
        self.trains_embedding = any(map(file.values.get, _MAY_TRAIN_EMBEDDING))
        self.removes_duplicates = file.flag("dataset_exact_deduplication").value
        self._val_size = file.get("val_set_size", Amount, 0.0)
        self._shuffles = file.flag("shuffle_merged_datasets", True).value
        self._seed = abs(file.get("seed", int, 42).value)
        self._is_rl = bool(file["rl"])
        self._packs = file.flag("sample_packing").value and not self._is_rl
        self._training_key = "pretraining_dataset" if file["pretraining_dataset"] else "datasets"
        self._streams = file.flag("streaming").value or self._training_key != "datasets"
        self._add(self._training_key)
        self._add("test_datasets")
        for key in ("dataset_shard_num", "shuffle_before_merging_datasets", "curriculum_sampling"):
            self.estimated = key if file[key] else self.estimated
        if not file[self._training_key]:
            self.refuse(
                "datasets", "no dataset is named", "add datasets, each with a path and a type"
            )
        if self._val_size.value and file["test_datasets"]:
            detail = "val_set_size and test_datasets are both set"
            self.refuse("val_set_size", detail, "set val_set_size to 0")
        self.require_eval_size(self._val_size)
        if self._val_size.value and self._shuffles and file["seed"] is None:
            self.estimated = "val_set_size"  # with no seed, other rows are held out each time
        self._judge_template("chat_template")

    def _add(self, key: str) -> None:
        value = self.file[key]
        if key == "pretraining_dataset" and isinstance(value, str):
            return self._add_source(
                Entry(self.file, key, self.installed), self.file.setting(key, value)
            )
        if not isinstance(value, list | None):
            return self.refuse(key, f"{key} is not a list", "begin each dataset with `- path:`")
        only_first = key != "test_datasets" and (
            key != "datasets" or (self._streams and self._packs)
        )
        for number in range(1 if value and only_first else len(value or ())):
            entry = Entry(self.file, f"{key}[{number}]", self.installed)
            if key == "datasets" and self.file["rl"] in ("dpo", "ipo", "simpo"):
                entry.accepted = self._dpo_keys()
            if not (path := entry.name("path", "")).value:
                self.refuse(entry.key, f"{entry.key} has no path", "begin it with `- path:`")
                continue
            self._judge_type(entry)
            self._judge_template(f"{entry.key}.chat_template")
            self._add_source(entry, path)
        return None

    def _add_source(self, entry: Entry, path: Setting[str]) -> None:
        if entry.values.get("shards"):
            self.estimated = f"{entry.key}.shards"
        # A local file has only a train split.
        default = "test" if entry.is_eval and not (self._is_rl or _is_file(path.value)) else "train"
        configs = entry.get("name", str | list[str], None).value
        for config in configs if isinstance(configs, list) else [configs]:
            take = Selection(
                split=entry.name("split", default),
                keys={
                    "config": f"{entry.key}.name",
                    "data_files": f"{entry.key}.data_files",
                    "builder": f"{entry.key}.ds_type",
                },
                is_streamed=self._streams and not entry.is_eval,
                skip=max(entry.get("skip", int, 0).value, 0),
            )
            source = DataSource(
                name=path,
                open=self.opener(path, partial(self._locate, entry, path, config), take),
                choose_format=partial(self._format, entry),
                is_eval=entry.is_eval,
                entry=entry.values,
            )
            self.sources.append(source)

    def _locate(self, entry: Entry, path: Setting[str], config: str | None) -> Location:
        if entry.values.get("type") == "_synthetic":
            raise Unchecked(f"{entry.key}.type makes up its rows")
        files = entry.get("data_files", Any, None).value
        revision = entry.get("revision", str | int, None).value
        found = locate(
            self.file, path, config=config, revision=revision and str(revision), data_files=files
        )
        if isinstance(found.path, str) or found.builder or entry.key.startswith("pretraining"):
            return found
        guess = next((kind for suffix, kind in _BUILDERS.items() if suffix in path.value), "json")
        builder = entry.name("ds_type", guess).value
        if found.path.is_file():
            return Location(path=found.path, builder=builder)
        # Beside a folder, data_files start at the working folder and not at that one.
        return (
            Location(path=self.file.resolve("."), data_files=files, builder=builder)
            if files
            else found
        )

    def _format(self, entry: Entry, row: Row | None) -> Format:
        kind, key = entry.values.get("type"), f"{entry.key}.type"
        for other in ("skip_prepare_dataset", "processor_type"):
            if self.file[other]:
                raise Unchecked(f"with {other}, rows are prepared during training")
        if entry.key.startswith("pretraining") and kind in (None, "pretrain"):
            return text.Pretraining(entry)
        if self._is_rl:
            form = self._preference_format(entry, kind)
        elif row and {"input_ids", "attention_mask", "labels"} <= row.keys():
            form = text.Tokenized(entry)
        elif isinstance(kind, dict):
            form = text.UserFormat(entry)
        elif kind:
            form = _FORMATS.get(str(kind), lambda _: None)(entry)
        elif row:
            reason = f"{key} is not set, and the columns are not tokens: {fields.listed(row)}"
            fix = "set it to chat_template, alpaca or completion"
            raise Fault("data.bad-field", reason, fix, self.file.place(key))
        else:
            form = None
        if form is None:
            raise Unchecked(f"{key} is {kind!s:.60}, whose rules gpuready does not have")
        return form

    def _preference_format(self, entry: Entry, kind: Any) -> Format | None:
        method = self.file["rl"]
        if method not in ("dpo", "ipo", "simpo", "orpo", "kto"):
            raise Unchecked(f"rows for rl: {method} are not checked")
        answers = pairs.SINGLE if method == "kto" else pairs.PAIR
        if isinstance(kind, dict):
            return pairs.Formatted(entry, answers) if method != "orpo" else None
        family, _, name = str(kind or "passthrough").partition(".")
        name = name or "default"
        if family == "passthrough":
            return pairs.Plain(entry, answers)
        if method == "orpo":
            return pairs.Orpo(entry, answers) if kind == "chat_template.argilla" else None
        if family == "chat_template" and method != "kto" and name in ("default", "argilla_chat"):
            return pairs.Templated(entry, prompt_in_chosen=name == "argilla_chat")
        if family in ("chatml", "llama3") and name in pairs.PROMPT_COLUMNS[answers]:
            return pairs.Tagged(entry, answers, family, name)
        return None

    def _dpo_keys(self) -> set[str] | None:
        if not self.installed:
            return set(DPO_KEYS)
        found = self.installed.find_class("axolotl.utils.schemas.datasets", "DPODataset")
        body = found.node.body if found else ()
        return {
            ast.unparse(node.target) for node in body if isinstance(node, ast.AnnAssign)
        } or None

    def _installed_names(self, folder: str, known: list[str]) -> list[str] | None:
        """None if this release keeps them elsewhere."""
        if not self.installed:
            return known
        path = self.installed.file(folder)
        return sorted(file.stem for file in path.iterdir()) if path and path.is_dir() else None

    def _judge_type(self, entry: Entry) -> None:
        kind = entry.get("type", Any, None)
        names = self._installed_names("axolotl/prompt_strategies", STRATEGIES)
        if not isinstance(kind.value, str) or self._is_rl or names is None:
            return
        names = [*_BUILT_IN.split(), *names]
        if kind.value.startswith("sharegpt") and "sharegpt" not in names:
            fix = (
                "set it to chat_template, with field_messages: conversations and"
                " message_property_mappings: {role: from, content: value}"
            )
            self.refuse_name(kind, "type any more", fix)
        # A dotted name may be the user's own module.
        elif "." not in kind.value and kind.value.partition(":")[0] not in names:
            self.refuse_name(kind, "type", suggest(kind.value, [n for n in names if n[0] != "_"]))

    def _judge_template(self, key: str) -> None:
        choice = self.file.get(key, str, "")
        names = self._installed_names(TEMPLATES_FOLDER, TEMPLATES)
        name = choice.value.removeprefix(FALLBACK)
        if choice.value == "jinja" and not self.file[f"{key}_jinja"]:
            self.refuse(
                key,
                f"{key} is jinja, and {key}_jinja is not set",
                "set it to a template or its file",
            )
        elif key == "chat_template" and not choice.value.startswith(FALLBACK):
            return  # its schema lists the names, so they are judged with the keys
        elif names and name not in ("", "jinja", OWN_TEMPLATE, *names):
            self.refuse_name(choice, "template", suggest(name, [OWN_TEMPLATE, *names]))

    def tokenizer(self, model: Tokenizer) -> RowTokenizer:
        special: dict[str, Any] = self.file.get("special_tokens", dict[str, Any], {}).value
        overrides = self.file["added_tokens_overrides"]
        lists = (
            self.file["tokens"],
            special.get("additional_special_tokens"),
            overrides and isinstance(overrides, dict) and list(overrides.values()),
        )
        added = [str(token) for tokens in lists if isinstance(tokens, list) for token in tokens]
        return RowTokenizer(model, {k: v for k, v in special.items() if isinstance(v, str)}, added)

    def divide(self, datasets: Sequence[Counts]) -> tuple[Counts, Counts]:
        """It shuffles, drops, and then holds out the last rows. For RL it drops first."""
        training = [source for source in self.sources if not source.is_eval]
        shards = [
            n if isinstance(n := s.entry.get("shards"), int) and n > 0 else 1 for s in training
        ]
        examples = counts.joined([part[::n] for part, n in zip(datasets, shards, strict=True)])
        examples = examples[examples["kept" if self._is_rl else "listed"]]
        examples = counts.shuffled(examples, self._seed) if self._shuffles else examples
        examples = examples[examples["kept"]][
            :: max(self.file.get("dataset_shard_num", int, 1).value, 1)
        ]
        kept = len(examples) - (
            0 if self._streams else held_out(self._val_size.value, len(examples))
        )
        return examples[:kept], examples[kept:]

    def packed(self, examples: Counts, limit: int) -> list[int] | None:
        if not (self._packs or self.file["pretraining_sample_concatenation"]):
            return None
        return counts.best_fit(examples["longest"].tolist(), limit)

    def eval_fault(self, examples: Counts, plan: RunPlan) -> Finding | None:
        setting, lengths = (
            self.file.flag("eval_sample_packing", True),
            examples["longest"][examples["kept"]],
        )
        if not (self._packs and setting.value and len(lengths)) or self._streams:
            return None
        gpus, room = (
            plan.hardware.world_size,
            (plan.max_seq_length.value or 0) * plan.batch_size.value,
        )
        steps = len(counts.best_fit(lengths.tolist(), room)) // (
            plan.gradient_accumulation_steps.value * gpus
        )
        steps, epochs = max(steps, self._fewest_eval_steps()), plan.schedule.epochs.value
        steps = math.floor(steps * epochs) - math.ceil(epochs) * bool(
            self.file["dataloader_drop_last"]
        )
        if steps and lengths.sum() >= room * gpus:
            return None
        detail = f"the eval set's {lengths.sum():,} tokens do not fill one batch of {room * gpus:,}"
        if not steps:
            detail = (
                f"axolotl stops, as the eval set's {lengths.sum():,} tokens are too few to pack"
            )
        where = (setting if not setting.is_default else self.file.flag("sample_packing")).where
        return (warned if steps else failed)(
            "config.bad-value", detail, "set eval_sample_packing: false", where
        )

    def _fewest_eval_steps(self) -> int:
        """Newer releases count at least one step in an epoch."""
        count = self.installed and self.installed.assigned(
            "axolotl.utils.trainer", "data_loader_len"
        )
        return int(not count or ast.unparse(count).startswith("max(1,"))

    def overrides(self, samples: Mapping[DataSource, Path], folder: Path) -> dict[str, Any]:
        entries = []
        for source, path in samples.items():
            entry = {key: value for key, value in source.entry.items() if key not in _LOCATING}
            # A streamed dataset is opened by `load_dataset`, which takes a folder and not a file.
            entries.append(
                _with_absolute_template(entry)
                | {"path": str(path.parent if self._streams else path)}
            )
        off = (
            "test_datasets",
            "dataset_exact_deduplication",
            "dataset_shard_num",
            "dataset_shard_idx",
        )
        template = _with_absolute_template(
            {"chat_template_jinja": self.file["chat_template_jinja"]}
        )
        return {
            "datasets": None,
            self._training_key: entries,
            "val_set_size": 0,
            **dict.fromkeys(off),
            **template,
        }


_FORMATS: dict[str, Callable[[Entry], Format]] = {
    "chat_template": Chat,
    "completion": text.Completion,
    "input_output": text.Segments,
    "bradley_terry.chat_template": pairs.Reward,
    "alpaca": partial(text.Alpaca, style="instruct"),
    "alpaca_instruct": partial(text.Alpaca, style="instruct"),
    **{f"alpaca:{style}": partial(text.Alpaca, style=style) for style in text.ALPACA_STYLES},
}


def _is_file(path: Any) -> bool:
    return isinstance(path, str) and os.path.isfile(path)  # which, unlike pathlib, takes any text


def _with_absolute_template(values: dict[str, Any]) -> dict[str, Any]:
    template = values.get("chat_template_jinja")
    return (
        values | {"chat_template_jinja": os.path.abspath(str(template))}
        if _is_file(template)
        else values
    )
