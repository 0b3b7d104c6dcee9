"""TRL's datasets: where they are, which format their columns mean, and how they are packed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuready.base.suggestions import suggest
from gpuready.data.record import Row
from gpuready.data.rows import counts
from gpuready.data.rows.counts import Counts, held_out
from gpuready.data.rows.faults import Fault, Unchecked
from gpuready.data.rows.format import Format
from gpuready.data.rows.reader import Location, Selection
from gpuready.data.rows.sources import DataSource
from gpuready.data.rows.tokenizer import RowTokenizer
from gpuready.plan.run_plan import Setting
from gpuready.trainers.config_file import Amount
from gpuready.trainers.config_rows import ConfigRows, locate
from gpuready.trainers.trl import rows_formats as formats
from gpuready.trainers.trl.rows_formats import is_chat
from gpuready.trainers.trl.rows_settings import RELEASE, Settings

if TYPE_CHECKING:
    from gpuready.model.tokenizer import Tokenizer

_BATCH = 1000  # rows that are packed together
# Scripts that are built on TRL load their data by these.
_OTHER_SCRIPTS = ("dataset_mixture", "dataset_mixer", "dataset_id_or_path", "dataset_prompt_column")


class TrlRows(ConfigRows):
    title, release = "TRL", RELEASE

    def read_keys(self) -> None:
        file = self.file
        self._settings = settings = Settings(file, self.method, self.installed)
        self.grows_embedding = bool(settings.template_path.value)
        self._eos = file.get("eos_token", str, "")
        self._workers = file.get("dataset_num_proc", int, 1).value or 1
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
        if self._settings.packing and file.values.get("max_length", 1) is None:
            self.refuse("max_length", "packing needs a max_length", "set one, such as 2048")

    def _add_named(self, name: Setting[str]) -> None:
        for split in self._splits[: 1 + self._evaluates]:
            if not split.value.replace(".", "_").isidentifier():
                fix = "name a whole split; `datasets` takes a slice or a sum as its split"
                self.refuse(split.key, f"{split.key} is {split.value}", fix)
            take = Selection(
                split=split, keys={"config": "dataset_config"}, is_streamed=self._streams
            )
            source = DataSource(
                name=name,
                open=self.opener(name, partial(self._locate, name, config=self._config), take),
                choose_format=self._format,
                is_eval=split is self._splits[1],
            )
            self.sources.append(source)

    def _add_mixture(self) -> None:
        file = self.file
        for number in range(len(file.get("datasets", list[dict[str, Any]], []).value)):
            key = f"datasets[{number}]"
            if not (path := file.get(f"{key}.path", str, "")).value:
                self.refuse(key, f"{key} has no path", "begin it with `- path:`")
            options = {
                name: file.get(f"{key}.{name}", str, None).value for name in ("name", "data_dir")
            }
            columns: Setting[list[str]] = file.get(f"{key}.columns", list[str], [])
            files = file[f"{key}.data_files"]
            name = path.to(files) if isinstance(files, str) and "/" not in path.value else path
            at = partial(
                self._locate,
                path,
                config=options["name"],
                data_dir=options["data_dir"],
                data_files=files,
            )
            take = Selection(
                split=file.get(f"{key}.split", str, "train"),
                keys={
                    "config": f"{key}.name",
                    "data_files": f"{key}.data_files",
                    "builder": path.key,
                },
                is_streamed=self._streams,
                columns=columns if columns.value else None,
            )
            source = DataSource(
                name=name,
                open=self.opener(name, at, take),
                choose_format=self._format,
                share=file.get(f"{key}.fraction", Amount, None).value,
            )
            self.sources.append(source)
        shares = [source.share is not None for source in self.sources]
        if any(shares) and (self._streams or not all(shares)):
            fix = "give every dataset a fraction or none, and none when streaming"
            self.refuse("datasets", "fraction cannot be used as it is", fix)
        made = ["train", "test"] if self._held.value else ["train"]
        train, test = self._splits
        if train.value not in made:
            self.refuse(
                train.key,
                f"`datasets` makes no split {train.value}",
                "take it out, and set split in each dataset",
            )
        if self._evaluates and test.value not in made:
            detail = (
                f"eval_strategy asks for evaluation, and `datasets` makes no split {test.value}"
            )
            fix = (
                f"take {test.key} out"
                if self._held.value
                else 'set test_split_size, or eval_strategy: "no"'
            )
            self.refuse("eval_strategy", detail, fix)
        if self._held.value:
            self.estimated = self._held.key  # its shuffle has no seed
            self.require_eval_size(self._held)

    def _locate(self, name: Setting[str], **options: Any) -> Location:
        found = locate(self.file, name, **options)
        if isinstance(found.path, Path) and found.path.is_file():
            builder = {".csv": "csv", ".parquet": "parquet", ".txt": "text"}.get(
                found.path.suffix, "json"
            )
            fix = f"write datasets: [{{path: {builder}, data_files: {name.value}}}]"
            raise Fault(
                "data.missing",
                f"{name.key} is a file, which TRL cannot open by its name",
                fix,
                name.where,
            )
        if (
            isinstance(found.path, Path)
            and not found.builder
            and (found.path / "state.json").exists()
        ):
            fix = f"write datasets: [{{path: arrow, data_files: {name.value}/*.arrow}}]"
            raise Fault(
                "data.missing",
                f"{name.value} is from save_to_disk, which TRL does not load",
                fix,
                name.where,
            )
        return found

    def _format(self, row: Row | None) -> Format:
        if self._skips:
            raise Unchecked("with skip_prepare_dataset, rows are prepared by the script")
        if row is None:
            if self._settings.answers_only.value:
                return formats.Whole(self._settings, "messages")  # enough to judge the template
            raise Unchecked("it has no row to show its format")
        if media := {"image", "images"} & row.keys():
            raise Unchecked(f"it has the column {min(media)}, and only text is read")
        if self.method in ("dpo", "kto"):
            return formats.Preference(self._settings, row)
        if self.method == "reward" and not {"chosen_ids", "chosen_input_ids"} & row.keys():
            return formats.Reward(self._settings, chat=is_chat(row.get("chosen")))
        if self.method == "grpo":
            return formats.Prompt(self._settings, chat=is_chat(row.get("prompt")))
        if self.method != "sft":
            raise Unchecked(f"its rows are not checked for the method {self.method}")
        return self._supervised(row)

    def _supervised(self, row: Row) -> Format:
        form: Format
        is_pair = {"chosen", "rejected"} <= row.keys()
        if self.guessed and (
            is_pair or ("prompt" in row and not {"completion", "messages"} & row.keys())
        ):
            reason = (
                "its columns are not for SFT, and the config does not say which method it is for"
            )
            raise Unchecked(
                reason, f"add --method {'dpo' if is_pair else 'grpo'}, or the one that you run"
            )
        if "input_ids" in row:
            form = formats.Tokenized(self._settings, chat=False)
        elif "prompt" in row:
            form = formats.Completion(self._settings, chat=is_chat(row["prompt"]))
        elif is_chat(row.get("conversations")) and "from" in row["conversations"][0]:
            form = formats.Whole(self._settings, "conversations")
        else:
            form = formats.Whole(
                self._settings, "messages" if isinstance(row.get("messages"), list) else None
            )
        if self._settings.answers_only.value and not form.is_chat:
            reason = "assistant_only_loss needs conversations, and the rows are not"
            raise Fault("data.bad-field", reason, "take it out", self._settings.answers_only.where)
        return form

    def tokenizer(self, model: Tokenizer) -> RowTokenizer:
        eos = self._eos
        if eos.value and model.backend.token_to_id(eos.value) is None:
            fix = suggest(eos.value, list(model.control_tokens.values()))
            raise Fault(
                "config.bad-value",
                f"eos_token {eos.value} is not a token of this tokenizer",
                fix,
                eos.where,
            )
        return RowTokenizer(model, {"eos_token": eos.value} if eos.value else {})

    def divide(self, datasets: Sequence[Counts]) -> tuple[Counts, Counts]:
        examples = counts.joined(datasets)
        if held := held_out(self._held.value, len(examples)) * bool(self.file["datasets"]):
            examples = counts.shuffled(examples, 0)
        return examples[held:], examples[:held]

    def packed(self, examples: Counts, limit: int) -> list[int] | None:
        if not self._settings.packing:
            return None
        batches = [
            b
            for shard in counts.shards(examples, self._workers)
            for b in counts.in_batches(shard, _BATCH)
        ]
        if self._settings.packing == "wrapped":
            return [length for batch in batches for length in counts.blocks(sum(batch), limit)]
        pieces = (
            [n for length in batch for n in counts.blocks(length, limit)] for batch in batches
        )
        return [length for batch in pieces for length in counts.best_fit(batch, limit)]

    def overrides(self, samples: Mapping[DataSource, Path], folder: Path) -> dict[str, Any]:
        off = ("dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split",
               "dataset_streaming", "streaming", "test_split_size", "dataset_num_proc")  # fmt: skip
        template = self._settings.template_path.value
        local = template and self.file.resolve(template).exists()
        return {
            "datasets": [{"path": "json", "data_files": str(path)} for path in samples.values()],
            "chat_template_path": str(self.file.resolve(template)) if local else template or None,
            **dict.fromkeys(off),
        }
