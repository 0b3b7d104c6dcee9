"""axolotl's datasets: where they are, which type reads each, and what becomes of a long row."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from gpuready.base.suggestions import suggest
from gpuready.data.record import Row
from gpuready.data.rows import fields
from gpuready.data.rows.common import OWN_TEMPLATE, CommonFormat, Long, Template, token_ids
from gpuready.data.rows.faults import Fault, Unchecked
from gpuready.data.rows.reader import Location, Selection
from gpuready.data.rows.tokenizer import RowTokenizer
from gpuready.plan.run_plan import Setting
from gpuready.trainers.axolotl.rows_shapes import TAGGED, Entry
from gpuready.trainers.config_file import Amount
from gpuready.trainers.config_rows import ConfigRows, locate

if TYPE_CHECKING:
    from gpuready.model.tokenizer import Tokenizer

# These two are as in `release`. An installed axolotl is asked instead.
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
TEMPLATES_FOLDER = "axolotl/utils/chat_templates/templates"
_DEFAULT, _FALLBACK = "tokenizer_default", "tokenizer_default_fallback_"
_BUILT_IN = "alpaca explainchoice concisechoice summarizetldr jeopardy oasst gpteacher reflection"
_BUILDERS = {".parquet": "parquet", ".arrow": "arrow", ".csv": "csv", ".txt": "text"}
_MAY_TRAIN_EMBEDDING = ("peft_trainable_token_indices", "lora_model_dir", "fix_untrained_tokens")
_LONG = {"drop": Long.DROP, "truncate": Long.CUT, "raise": Long.STOP}


class AxolotlRows(ConfigRows):
    title, release = "axolotl", "0.19.0"

    def read_keys(self) -> None:
        file = self.file
        file.acknowledge("chat_template_jinja", "tokens", "special_tokens", "dataset_prepared_path")
        self.grows_embedding = True
        self.trains_embedding = any(map(file.values.get, _MAY_TRAIN_EMBEDDING))
        self.removes_duplicates = file.flag("dataset_exact_deduplication").value
        strategies = Literal["drop", "truncate", "raise"]
        self._long = _LONG[file.get("excess_length_strategy", strategies, "drop").value]
        self._is_rl = bool(file["rl"])
        self.packs = file.flag("sample_packing").value and not self._is_rl
        training = "pretraining_dataset" if file["pretraining_dataset"] else "datasets"
        self._streams = file.flag("streaming").value or training != "datasets"
        self.resampled = "dataset_shard_num" if file["dataset_shard_num"] else None
        self._add(training)
        self._add("test_datasets")
        if not file[training]:
            fix = "add datasets, each with a path and a type"
            self.refuse("datasets", "no dataset is named", fix)
        if (size := file.get("val_set_size", Amount, 0.0)).value and file["test_datasets"]:
            detail = "val_set_size and test_datasets are both set"
            self.refuse("val_set_size", detail, "set val_set_size to 0")
        values = file.values  # so that these keys stay listed as unchecked
        is_fixed = "seed" in values or values.get("curriculum_sampling")
        is_random = values.get("shuffle_merged_datasets", True) and not is_fixed
        self.hold_out(size.to(0) if self._streams else size, "set seed: 42" if is_random else None)
        self._judge_template("chat_template")

    def _add(self, key: str) -> None:
        value = self.file[key]
        if key == "pretraining_dataset" and isinstance(value, str):
            return self._add_source(Entry(self.file, key), self.file.setting(key, value))
        if not isinstance(value, list | None):
            return self.refuse(key, f"{key} is not a list", "begin each dataset with `- path:`")
        is_joined = key == "datasets" and not (self._streams and self.packs)
        only_first = not is_joined and key != "test_datasets"
        for number in range(1 if value and only_first else len(value or ())):
            entry = Entry(self.file, f"{key}[{number}]")
            if not (path := entry.name("path", "")).value:
                self.refuse(entry.key, f"{entry.key} has no path", "begin it with `- path:`")
                continue
            self._judge_type(entry)
            self._judge_template(f"{entry.key}.chat_template")
            self._add_source(entry, path)
        return None

    def _add_source(self, entry: Entry, path: Setting[str]) -> None:
        is_eval = entry.key.startswith("test_datasets")
        if entry.get("shards", Any, None).value:
            self.resampled = f"{entry.key}.shards"
        # A local file has only a train split.
        has_test = is_eval and not (self._is_rl or os.path.isfile(path.value))
        keys = {"config": "name", "data_files": "data_files", "builder": "ds_type"}
        take = Selection(
            split=entry.name("split", "test" if has_test else "train"),
            keys={field: f"{entry.key}.{key}" for field, key in keys.items()},
            is_streamed=self._streams and not is_eval,
            skip=max(entry.get("skip", int, 0).value, 0),
        )
        configs = entry.get("name", str | list[str], None).value
        for config in configs if isinstance(configs, list) else [configs]:
            at, form = partial(self._locate, entry, path, config), partial(self._format, entry)
            self.add(path, at, take, form, is_eval=is_eval)

    def _locate(self, entry: Entry, path: Setting[str], config: str | None) -> Location:
        if entry.type == "_synthetic":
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
        here = Location(path=self.file.resolve("."), data_files=files, builder=builder)
        return here if files else found

    def _format(self, entry: Entry, row: Row | None) -> CommonFormat:
        for other in ("skip_prepare_dataset", "processor_type"):
            if self.file[other]:
                raise Unchecked(f"with {other}, rows are prepared during training")
        form = self._preference(entry) if self._is_rl else self._supervised(entry, row)
        if form is None:
            reason = f"{entry.key}.type is {entry.type!s:.60}, whose rules gpuready does not have"
            raise Unchecked(reason)
        if entry.key.startswith("test_datasets") and self.file["eval_sequence_len"]:
            form.long = Long.KEEP  # its limit is another
        form.trains_prompt = entry.trains_prompt and not self._is_rl
        form.typed_on_purpose = [*form.typed_on_purpose, *self._added_tokens()]
        return form

    def _supervised(self, entry: Entry, row: Row | None) -> CommonFormat | None:
        long, template = self._long, partial(self._template, entry)
        if entry.key.startswith("pretraining") and entry.type in (None, "pretrain"):
            return CommonFormat(entry.text, Long.SPLIT if self.packs else Long.CUT)
        if row and {"input_ids", "attention_mask", "labels"} <= row.keys():
            return CommonFormat(token_ids, long)
        match entry.type:
            case "chat_template":
                return CommonFormat(entry.chat, long, template)
            case str(kind) if kind.partition(":")[0] in ("alpaca", "alpaca_instruct"):
                return CommonFormat(entry.alpaca, long, layout=f"the prompt of {kind}")
            case dict():
                return CommonFormat(entry.instruction, long)
            case "completion":
                return CommonFormat(entry.text, Long.SPLIT)
            case "input_output":
                return CommonFormat(entry.segments, long)
            case "bradley_terry.chat_template":
                return CommonFormat(entry.chat_pair, Long.CUT, template, has_labels=False)
            case None if row:
                key = f"{entry.key}.type"
                reason = f"{key} is not set, and the columns are not tokens: {fields.listed(row)}"
                fix = "set it to chat_template, alpaca or completion"
                raise Fault("data.bad-field", reason, fix, self.file.place(key))
        return None

    def _preference(self, entry: Entry) -> CommonFormat | None:
        if (method := self.file["rl"]) not in ("dpo", "ipo", "simpo", "orpo", "kto"):
            raise Unchecked(f"rows for rl: {method} are not checked")
        if isinstance(entry.type, dict):
            return CommonFormat(entry.formatted_pair, self._long) if method != "orpo" else None
        family, _, name = str(entry.type or "passthrough").partition(".")
        if family == "passthrough":
            return CommonFormat(entry.plain_pair, self._long)
        if family == "chat_template" and method != "kto":
            return CommonFormat(entry.chat_pair, self._long, partial(self._template, entry))
        if family in ("chatml", "llama3") and (name or "default") in TAGGED and method != "orpo":
            return CommonFormat(entry.tagged_pair, self._long, layout=f"the tags of {entry.type}")
        return None

    def _template(self, entry: Entry, tokenizer: RowTokenizer) -> Template:
        """The run's template becomes the tokenizer's, which a dataset then takes by default."""
        if self.file["tokenizer_use_mistral_common"]:
            return Template("mistral-common's format")
        found = Template(OWN_TEMPLATE, own) if (own := tokenizer.own_template()) else None
        for key in ("chat_template", f"{entry.key}.chat_template"):
            jinja = self.file.get(f"{key}_jinja", str, "")
            name = self.file.get(key, str, "jinja" if jinja.value else _DEFAULT).value
            if name == "jinja" and jinja.value:
                is_file = os.path.isfile(jinja.value)  # which, unlike pathlib, takes any text
                if not is_file and "{" not in jinja.value:
                    reason = f"{jinja.key} is neither a template nor a file: {jinja.value:.80}"
                    raise Fault("model.no-template", reason, "correct the path", jinja.where)
                source = self.file.resolve(jinja.value) if is_file else jinja.value
                found = Template(jinja.key, tokenizer.template(source))
            elif name != _DEFAULT and not (found and name.startswith(_FALLBACK)):
                name = name.removeprefix(_FALLBACK)
                path = self.installed and self.installed.file(f"{TEMPLATES_FOLDER}/{name}.jinja")
                named = tokenizer.template(path) if isinstance(path, Path) else None
                found = Template(f"axolotl's {name} template", named)
        if found:
            return found
        reason = "the tokenizer has no chat template, and chat_template names none"
        fix = "use the model's instruct variant, or set chat_template: chatml"
        raise Fault("model.no-template", reason, fix, self.file.place("chat_template"))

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
        name = choice.value.removeprefix(_FALLBACK)
        if choice.value == "jinja" and not self.file[f"{key}_jinja"]:
            detail = f"{key} is jinja, and {key}_jinja is not set"
            self.refuse(key, detail, "set it to a template or its file")
        elif key == "chat_template" and not choice.value.startswith(_FALLBACK):
            return  # its schema lists the names, so they are judged with the keys
        elif names and name not in ("", "jinja", _DEFAULT, *names):
            self.refuse_name(choice, "template", suggest(name, [_DEFAULT, *names]))

    def _added_tokens(self) -> list[str]:
        overrides = self.file["added_tokens_overrides"]
        lists = [self.file["tokens"], self.file["special_tokens.additional_special_tokens"]]
        lists += [list(overrides.values())] if isinstance(overrides, dict) else []
        return [str(token) for tokens in lists if isinstance(tokens, list) for token in tokens]

    def tokenizer(self, model: Tokenizer) -> RowTokenizer:
        given: dict[str, Any] = self.file.get("special_tokens", dict[str, Any], {}).value
        special = {role: token for role, token in given.items() if isinstance(token, str)}
        return RowTokenizer(model, special, self._added_tokens())
