"""TRL's datasets: where they are, which shape their columns mean, and the fate of a long row."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuready.base.suggestions import suggest
from gpuready.data.dataset_files import BUILDERS
from gpuready.data.record import Row
from gpuready.data.rows.common import OWN_TEMPLATE, CommonFormat, Long, Template, token_ids
from gpuready.data.rows.faults import Fault, Unchecked
from gpuready.data.rows.reader import Location, Selection
from gpuready.data.rows.tokenizer import RowTokenizer
from gpuready.plan.run_plan import Setting
from gpuready.trainers.config_file import Amount
from gpuready.trainers.config_rows import ConfigRows, locate
from gpuready.trainers.trl import rows_shapes as shapes

if TYPE_CHECKING:
    from gpuready.model.tokenizer import Tokenizer

# Scripts that are built on TRL load their data by these.
_OTHER_SCRIPTS = ("dataset_mixture", "dataset_mixer", "dataset_id_or_path", "dataset_prompt_column")
_SPLIT_BEFOREHAND = (
    "TRL's seed does not reach it: split the rows into FOLDER/train.jsonl and FOLDER/test.jsonl,"
    " and set dataset_name: FOLDER in place of datasets and test_split_size"
)


class TrlRows(ConfigRows):
    title, release = "TRL", "1.20.0"

    def read_keys(self) -> None:
        file = self.file
        self._text_column = file.get("dataset_text_field", str, "text")
        self._template_path = file.get("chat_template_path", str, "")
        self.grows_embedding = bool(self._template_path.value)
        self._answers_only = file.flag("assistant_only_loss").value and self.method == "sft"
        self._masks_prompt = file.flag("completion_only_loss", True).value
        self.packs = file.flag("packing").value and self.method == "sft"
        keeps_end = file["truncation_mode"] == "keep_end" and not self.packs
        self._long = Long.CUT_START if keeps_end else Long.CUT
        if file["packing_strategy"] not in (None, "bfd") and self.packs:
            self._long = Long.SPLIT
        self._eos = file.get("eos_token", str, "")
        file.acknowledge("dataset_num_proc")
        self._skips = file.flag("dataset_kwargs.skip_prepare_dataset").value
        self._held = file.get("test_split_size", Amount, 0.0)
        self._splits = [file.get(f"dataset_{name}_split", str, name) for name in ("train", "test")]
        self._evaluates = file["eval_strategy"] not in (None, False, "no")
        self._streams = file.flag("streaming" if file["datasets"] else "dataset_streaming").value
        name = file.get("dataset_name", str, "")
        self._config = file.get("dataset_config", str, None).value
        if other := next((key for key in _OTHER_SCRIPTS if key in file.values), None):
            why = Unchecked("it is a key of a script that loads the data in its own way")
            self.add_unread(Setting(other, other, file.place(other)), why)
        elif file["datasets"]:
            self._add_mixture()
        elif name.value:
            self._add_named(name)
        else:
            self.refuse("dataset_name", "no dataset is named", "set dataset_name or datasets")
        if self.packs and file.values.get("max_length", 1) is None:
            self.refuse("max_length", "packing needs a max_length", "set one, such as 2048")

    def _add_named(self, name: Setting[str]) -> None:
        for split in self._splits[: 1 + self._evaluates]:
            if not split.value.replace(".", "_").isidentifier():
                fix = "name a whole split; `datasets` takes a slice or a sum as its split"
                self.refuse(split.key, f"{split.key} is {split.value}", fix)
            keys, is_eval = {"config": "dataset_config"}, split is self._splits[1]
            take = Selection(split=split, keys=keys, is_streamed=self._streams)
            at = partial(self._locate, name, config=self._config)
            self.add(name, at, take, self._format, is_eval=is_eval)

    def _add_mixture(self) -> None:
        file, (train, test) = self.file, self._splits
        entries: list[Row] = file.get("datasets", list[dict[str, Any]], []).value
        for number in range(len(entries)):
            self._add_entry(f"datasets[{number}]")
        shares = [entry.get("fraction") is not None for entry in entries]
        self.resampled = "fraction" if any(shares) else None
        if any(shares) and (self._streams or not all(shares)):
            fix = "give every dataset a fraction or none, and none when streaming"
            self.refuse("datasets", "fraction cannot be used as it is", fix)
        self.hold_out(self._held, _SPLIT_BEFOREHAND)
        made = ["train", "test"] if self.held_out else ["train"]
        if train.value not in made:
            fix = "take it out, and set split in each dataset"
            self.refuse(train.key, f"`datasets` makes no split {train.value}", fix)
        if self._evaluates and test.value not in made:
            detail = f"eval_strategy is set, and `datasets` makes no split {test.value}"
            unsplit = 'set test_split_size, or eval_strategy: "no"'
            fix = f"take {test.key} out" if self.held_out else unsplit
            self.refuse("eval_strategy", detail, fix)

    def _add_entry(self, key: str) -> None:
        file, files = self.file, self.file[f"{key}.data_files"]
        if not (path := file.get(f"{key}.path", str, "")).value:
            self.refuse(key, f"{key} has no path", "begin it with `- path:`")
        config, folder = (file.get(f"{key}.{n}", str, None).value for n in ("name", "data_dir"))
        at = partial(self._locate, path, config=config, data_dir=folder, data_files=files)
        columns: Setting[list[str]] = file.get(f"{key}.columns", list[str], [])
        take = Selection(
            split=file.get(f"{key}.split", str, "train"),
            keys={"config": f"{key}.name", "data_files": f"{key}.data_files", "builder": path.key},
            is_streamed=self._streams,
            columns=columns if columns.value else None,
        )
        name = path.to(files) if isinstance(files, str) and "/" not in path.value else path
        self.add(name, at, take, self._format)

    def _locate(self, name: Setting[str], **options: Any) -> Location:
        found = locate(self.file, name, **options)
        if not isinstance(path := found.path, Path) or found.builder:
            return found
        if path.is_file():
            reason = f"{name.key} is a file, which TRL cannot open by its name"
            entry = f"path: {BUILDERS.get(path.suffix, 'json')}, data_files: {name.value}"
        elif (path / "state.json").exists():
            reason = f"{name.value} is from save_to_disk, which TRL does not load"
            entry = f"path: arrow, data_files: {name.value}/*.arrow"
        else:
            return found
        raise Fault("data.missing", reason, f"write datasets: [{{{entry}}}]", name.where)

    def _format(self, row: Row | None) -> CommonFormat:
        if self._skips:
            raise Unchecked("with skip_prepare_dataset, rows are prepared by the script")
        if row is None:
            raise Unchecked("it has no row to show its format")
        if media := {"image", "images"} & row.keys():
            raise Unchecked(f"it has the column {min(media)}, and only text is read")
        if (method := self.method) == "sft":
            return self._supervised(row)
        is_tokenized = {"chosen_ids", "chosen_input_ids"} & row.keys()
        if method not in ("dpo", "kto", "reward", "grpo") or is_tokenized:
            raise Unchecked(f"its rows are not checked for the method {method}")
        is_pair = method in ("dpo", "reward") or (method == "kto" and "chosen" in row)
        shape = shapes.pair if is_pair else shapes.prompt if method == "grpo" else shapes.labelled
        is_chat = _is_chat(row.get("chosen" if is_pair else "prompt"))
        return CommonFormat(
            partial(shape, is_chat=is_chat),
            {"reward": Long.DROP, "grpo": Long.KEEP}.get(method, self._long),
            self._template if is_chat else None,
            has_labels=method in ("dpo", "kto"),
            drops_untrained=True,
        )

    def _supervised(self, row: Row) -> CommonFormat:
        is_pair = {"chosen", "rejected"} <= row.keys()
        is_prompt = "prompt" in row and not {"completion", "messages"} & row.keys()
        if self.guessed and (is_pair or is_prompt):
            reason = "its columns are not for SFT, and the config does not name its method"
            fix = f"add --method {'dpo' if is_pair else 'grpo'}, or the one that you run"
            raise Unchecked(reason, fix)
        if "input_ids" in row:
            return CommonFormat(token_ids, self._long)
        is_shared = _is_chat(row.get("conversations")) and "from" in row["conversations"][0]
        if "prompt" in row:
            is_chat = _is_chat(row["prompt"])
            shape = partial(shapes.answered, is_chat=is_chat)
        elif is_chat := is_shared or isinstance(row.get("messages"), list):
            column = "conversations" if is_shared else "messages"
            shape = partial(shapes.chat, column, needs_answer=self._answers_only)
        else:
            shape = partial(shapes.text, self._text_column)
        if self._answers_only and not is_chat:
            reason = "assistant_only_loss needs conversations, and the rows are not"
            where = self.file.place("assistant_only_loss")
            raise Fault("data.bad-field", reason, "take it out", where)
        masks = self._answers_only or ("prompt" in row and self._masks_prompt)
        template = self._template if is_chat else None
        return CommonFormat(
            shape, self._long, template, trains_prompt=not masks, drops_untrained=not self.packs
        )

    def _template(self, tokenizer: RowTokenizer) -> Template:
        path, jinja = self._template_path, tokenizer.own_template()
        if path.value.endswith((".jinja", ".j2")):
            if not (file := self.file.resolve(path.value)).is_file():
                fix = f"correct {path.key}"
                raise Fault("model.no-template", f"there is no {path.value}", fix, path.where)
            jinja = tokenizer.template(file)
        elif path.value:
            return Template(f"the chat template of {path.value}")
        if jinja is None:
            reason = "the rows are conversations, and the tokenizer has no chat template"
            fix = "use the model's instruct variant"
            if self.method in ("sft", "reward"):
                fix += f", or set {path.key} to a Jinja file"
            raise Fault("model.no-template", reason, fix, path.where)
        if self._answers_only and not jinja.marks_generation:  # TRL may have one that does
            return Template("a form of the chat template that marks the answers")
        return Template(path.value or OWN_TEMPLATE, jinja)

    def tokenizer(self, model: Tokenizer) -> RowTokenizer:
        eos = self._eos
        if eos.value and model.backend.token_to_id(eos.value) is None:
            fix = suggest(eos.value, list(model.control_tokens.values()))
            reason = f"eos_token {eos.value} is not a token of this tokenizer"
            raise Fault("config.bad-value", reason, fix, eos.where)
        return RowTokenizer(model, {"eos_token": eos.value} if eos.value else {})


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
