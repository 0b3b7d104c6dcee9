"""LLaMA-Factory's datasets: how they are named, and how they are mixed, split and packed."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuready.base import textfile
from gpuready.base.commands import short_path
from gpuready.base.suggestions import suggest
from gpuready.data.record import Row
from gpuready.data.rows import counts
from gpuready.data.rows.counts import Counts, held_out
from gpuready.data.rows.faults import Fault, Unchecked
from gpuready.data.rows.format import Format
from gpuready.data.rows.reader import Location, Selection
from gpuready.data.rows.sources import DataSource
from gpuready.data.rows.tokenizer import RowTokenizer
from gpuready.findings import Finding, Place, failed, warned
from gpuready.plan.run_plan import Setting
from gpuready.trainers.config_file import Amount, Count
from gpuready.trainers.config_rows import ConfigRows, missing
from gpuready.trainers.llamafactory import rows_stages as stages
from gpuready.trainers.llamafactory import rows_template
from gpuready.trainers.llamafactory.plan import is_v1
from gpuready.trainers.llamafactory.rows_entry import FORMATTINGS, Entry
from gpuready.trainers.llamafactory.rows_settings import Settings
from gpuready.trainers.llamafactory.rows_template import FOR_TEXT, WITH_MEDIA, takes_media

if TYPE_CHECKING:
    from gpuready.model.files import ModelFiles
    from gpuready.model.tokenizer import Tokenizer

INFO = "dataset_info.json"
_BUILDERS = {".arrow": "arrow", ".csv": "csv", ".json": "json", ".jsonl": "json",
             ".parquet": "parquet", ".txt": "text"}  # fmt: skip
_MEDIA = re.compile("vision|visual|image|video|audio|thinker")  # in the keys of config.json
_MAPPING = ("formatting", "ranking", "columns", "tags")
_NOT_IN_A_SAMPLE = (
    "eval_dataset", "val_size", "max_samples", "tokenized_path", "streaming", "mix_strategy",
    "interleave_probs", "preprocessing_num_workers", "preprocessing_batch_size",
)  # fmt: skip


class FactoryRows(ConfigRows):
    title, release = "LLaMA-Factory", "0.9.5"
    new_token_fix = (
        "set template to this model's own, or to train the new token set resize_vocab: true"
    )

    def read_keys(self) -> None:
        file = self.file
        if is_v1(file):
            why = Unchecked(
                "train_dataset is of LLaMA-Factory's v1 layout, whose rows are not read"
            )
            self.add_unread(file.setting("train_dataset", str(file["train_dataset"])), why)
        self._stage = file.get("stage", str, "sft")
        self._settings = Settings(file, self._stage.value, self.installed)
        self.reserved = int(self._settings.asked_to_pack)
        self._added = [*self._names("add_tokens"), *self._names("add_special_tokens")]
        self.grows_embedding = file.flag("resize_vocab").value or bool(self._added)
        # It saves the embedding with the adapter once it has resized it, unless told what to save.
        self.trains_embedding = bool(
            (self.grows_embedding and not file["additional_target"])
            or file.values.get("adapter_name_or_path")
        )
        self._val_size = file.get("val_size", Amount, 0.0)
        self._seed = abs(file.get("seed", int, 42).value)
        self._batch = file.get("preprocessing_batch_size", Count, 1000).value
        self._workers = file.get("preprocessing_num_workers", int, 1).value or 1
        self._most_rows = file.get("max_samples", Count, None).value
        self._streams = file.flag("streaming").value
        self._folder = file.get("dataset_dir", str, "data")
        self._mix = file.get("mix_strategy", str, "concat").value
        self._shares = self._names("interleave_probs")
        self._tokenized = file.get("tokenized_path", str, "")
        if self._mix != "concat":
            self.estimated = "mix_strategy"
        self._places: list[Place] = []  # of the entries, which findings name
        if not self.sources:
            for key in ("dataset", "eval_dataset"):
                for name in self._names(key):
                    self._add(file.setting(key, name))
            self._judge_settings()

    def _names(self, key: str) -> list[str]:
        value = self.file[key]
        names = value if isinstance(value, list) else [] if value is None else str(value).split(",")
        return [str(name).strip() for name in names]

    def _judge_settings(self) -> None:
        file, name = self.file, self._settings.template_name
        if not file["dataset"]:
            self.refuse("dataset", "no dataset is named", f"set dataset to a name in {INFO}")
        names = list(self._settings.registered) if self.installed else rows_template.NAMES
        if name.value and names and name.value not in names:
            self.refuse_name(name, "template", suggest(name.value, names))
        conflicts = [
            ("val_size", "eval_dataset", self._val_size.value and file["eval_dataset"]),
            (
                "mask_history",
                "train_on_prompt",
                self._settings.masks_history and self._settings.trains_prompt,
            ),
            ("max_samples", "streaming", self._most_rows and self._streams),
        ]
        for key, other, clash in conflicts:
            if clash:
                self.refuse(key, f"{key} and {other} are both set", "take one of them out")
        if (
            self._settings.trains_prompt
            and self._settings.template
            and self._settings.template.efficient_eos
        ):
            detail = f"the {name.value} template does not allow train_on_prompt"
            self.refuse("train_on_prompt", detail, "take it out")
        if self._streams and 0 < self._val_size.value < 1:
            self.refuse(
                "val_size", "with streaming, val_size cannot be a share", "give a number of rows"
            )
        elif not self._streams:
            self.require_eval_size(self._val_size)
        if self._shares and (
            self._mix == "concat" or len(self._shares) != len(self._names("dataset"))
        ):
            detail = "interleave_probs needs an interleaving mix_strategy, and one share a dataset"
            self.refuse("interleave_probs", detail, "set them so, or take it out")
        asking = ["do_eval"] * file.flag("do_eval").value
        asking += ["eval_strategy"] * (file["eval_strategy"] not in (None, False, "no"))
        if asking and not (self._val_size.value or file["eval_dataset"]):
            fix = f"set val_size or eval_dataset, or take {asking[0]} out"
            self.refuse(
                asking[0], f"{asking[0]} asks for evaluation, and there is no eval data", fix
            )

    def _add(self, name: Setting[str]) -> None:
        try:
            entry = self._entry(name)
        except (Fault, Unchecked) as problem:
            return self.add_unread(name, problem, name.key == "eval_dataset")
        self._judge_entry(entry)
        self._places += entry.where
        if sampled := entry.values.get("num_samples"):
            self.estimated = f"{entry.name}.num_samples"
        take = Selection(
            split=entry.setting("split", str(entry.values.get("split", "train"))),
            keys={"config": f"{entry.name}.subset"},
            is_streamed=self._streams,
            most_rows=None if sampled else self._most_rows,
            strict_types=True,
        )
        source = DataSource(
            name=name,
            open=self.opener(name, partial(self._locate, entry), take),
            choose_format=partial(self._format, entry),
            is_eval=name.key == "eval_dataset",
            entry=entry.values,
        )
        return self.sources.append(source)

    def _entry(self, name: Setting[str]) -> Entry:
        folder, tokenized = self._folder, self.file.resolve(self._tokenized.value)
        if self._tokenized.value and tokenized.is_dir() and any(tokenized.iterdir()):
            raise Unchecked("tokenized_path holds prepared rows, which are used instead")
        if folder.value == "ONLINE":
            return Entry(name.value, {"hf_hub_url": name.value}, name.where)
        if folder.value.startswith("REMOTE:"):
            raise Unchecked(f"dataset_dir names a {INFO} on the Hub, which is not fetched")
        path = self.file.resolve(folder.value) / INFO
        try:
            text = textfile.read_text(path, only_utf8=True)
            entries = json.loads(text)
        except OSError:
            raise missing(self.file, folder, os.path.join(folder.value, INFO)) from None
        except textfile.NotText as error:
            where = (Place.of(path, error.line),)
            raise Fault("data.syntax", error.reason, error.remedy, where) from None
        except (ValueError, RecursionError) as error:
            place = Place.of(path, getattr(error, "lineno", None))
            reason = f"{INFO} is not valid JSON: {getattr(error, 'msg', error)}"
            raise Fault(
                "data.syntax", reason, "correct it, and save it as plain UTF-8", (place,)
            ) from None
        entries = (
            {k: v for k, v in entries.items() if isinstance(v, dict)}
            if isinstance(entries, dict)
            else {}
        )
        if name.value not in entries:
            reason = f"{short_path(path)} has no entry {name.value}"
            raise Fault("data.missing", reason, self._instead(name, entries), name.where)
        found = re.search(rf'"{re.escape(name.value)}"\s*:\s*\{{', text)
        where = (Place.of(path, found and text.count("\n", 0, found.start()) + 1),)
        values = entries[name.value]
        if not all(isinstance(values.get(key, {}), dict) for key in ("columns", "tags")):
            raise Fault(
                "data.bad-field",
                f"{name.value}'s columns or tags is not a map",
                "correct it",
                where,
            )
        return Entry(name.value, values, where)

    def _instead(self, name: Setting[str], entries: dict[str, Any]) -> str:
        file_name = os.path.basename(name.value)
        for key, entry in entries.items():
            if os.path.basename(str(entry.get("file_name"))) == file_name:
                return f"{name.key} takes an entry's name, not a file's: write {key}"
        if not entries or Path(file_name).suffix in _BUILDERS:
            stem = Path(file_name).stem
            return f'add "{stem}": {{"file_name": "{file_name}"}} to it, and set {name.key}: {stem}'
        return suggest(name.value, entries)

    def _judge_entry(self, entry: Entry) -> None:
        stage, name = self._stage, entry.name
        if entry.formatting not in FORMATTINGS:
            detail = f"{name}.formatting is {entry.formatting}"
            fix = suggest(str(entry.formatting), FORMATTINGS)
            self.faults.append(failed("config.bad-value", detail, fix, entry.where))
        if entry.is_ranked != (stage.value in ("dpo", "rm")):
            if entry.is_ranked:
                detail = f"stage {stage.value} takes no preference pairs, and {name} has them"
                fix = "use a dataset without `ranking`, or stage: dpo"
            else:
                detail = f"stage {stage.value} needs preference pairs, and {name} has no `ranking`"
                fix = f'give {name} "ranking": true and its two columns, or use stage: sft'
            self.faults.append(
                failed("config.bad-value", detail, fix, [*stage.where, *entry.where])
            )

    def _locate(self, entry: Entry) -> Location:
        values = entry.values
        other_hub = any(
            os.environ.get(f"USE_{hub}_HUB", "0").lower() in ("1", "true", "y")
            for hub in ("MODELSCOPE", "OPENMIND")
        )
        if "hf_hub_url" in values and not other_hub:
            name, local = str(values["hf_hub_url"]), self.file.resolve(str(values["hf_hub_url"]))
            return Location(
                path=local if local.is_dir() else name,
                config=values.get("subset"),
                data_dir=values.get("folder"),
            )
        for key in ("ms_hub_url", "om_hub_url", "hf_hub_url", "script_url", "cloud_file_name"):
            if key in values:
                raise Unchecked(
                    f"{entry.name}.{key} is loaded from a place that gpuready does not read"
                )
        if not (name := str(values.get("file_name") or "")):
            raise Fault(
                "data.missing",
                f"{entry.name} has no file_name or hf_hub_url",
                "add one",
                entry.where,
            )
        if not (path := self.file.resolve(self._folder.value) / name).exists():
            fix = f"correct {entry.name}.file_name, which starts at dataset_dir"
            raise Fault("data.missing", f"there is no {short_path(path)}", fix, entry.where)
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        kinds = {_BUILDERS.get(file.suffix) for file in files}
        if len(kinds) != 1 or None in kinds:
            reason = f"{short_path(path)} is not one kind of file out of {', '.join(_BUILDERS)}"
            raise Fault(
                "data.missing",
                reason,
                "rename or unpack it, and keep no other file in a folder",
                entry.where,
            )
        return Location(
            path=path, data_files=[file.name for file in files] if path.is_dir() else None
        )

    def _format(self, entry: Entry, _: Row | None) -> Format:
        for media in ("images", "videos", "audios"):
            if entry.columns.get(media):
                raise Unchecked(f"{entry.name}.columns.{media} is set, and only text is read")
        if self.file["split_special_tokens"]:
            raise Unchecked("split_special_tokens changes the tokenizer")
        stage = self._stage.value
        if stage in ("dpo", "rm", "kto"):
            return stages.LastAnswer(self._settings, entry)
        if stage not in ("sft", "pt"):
            raise Unchecked(f"rows for stage: {stage} are not checked")
        return (
            stages.Supervised(self._settings, entry)
            if stage == "sft"
            else stages.Pretraining(self._settings, entry)
        )

    def fingerprint(self) -> object:
        return (config := super().fingerprint()) and (config, self._places)

    def model_fault(self, model: ModelFiles) -> Finding | None:
        name, arguments = (
            self._settings.template_name,
            self._settings.registered.get(self._settings.template_name.value, {}),
        )
        with_media = takes_media(arguments) if self.installed else name.value in WITH_MEDIA
        has_processor = any(model.folder.glob("*processor_config.json"))
        if (
            not with_media
            or self._stage.value == "pt"
            or has_processor
            or any(map(_MEDIA.search, model.config))
        ):
            return None
        detail = (
            f"the {name.value} template needs a multimodal model's processor, and this has none"
        )
        for_text = [other for other in FOR_TEXT if other[:4] == name.value[:4]] or ["default"]
        fix = f"set template to one for text, such as {' or '.join(for_text[-3:])}"
        return (failed if self.installed else warned)("config.bad-value", detail, fix, name.where)

    def tokenizer(self, model: Tokenizer) -> RowTokenizer:
        words = list(self._settings.template.stop_words) if self._settings.template else []
        special = {} if "eos_token" in model.special else {"eos_token": "<|endoftext|>"}
        if words and self._settings.template and self._settings.template.replace_eos:
            special["eos_token"] = words.pop(0)
        return RowTokenizer(model, special, [*self._added, *words])

    def divide(self, datasets: Sequence[Counts]) -> tuple[Counts, Counts]:
        """It holds out rows before it drops any."""
        parts = []
        for source, part in zip((s for s in self.sources if not s.is_eval), datasets, strict=True):
            if isinstance(sampled := source.entry.get("num_samples"), int) and not self._streams:
                part = counts.repeated(part, min(sampled, self._most_rows or sampled))
            parts.append(part)
        if self._mix in ("interleave_under", "interleave_over") and len(parts) > 1:
            parts = self._interleaved(parts)
        examples = counts.joined(parts)
        if held := held_out(self._val_size.value, len(examples)):
            examples = counts.shuffled(examples, self._seed)
        return examples[held:], examples[:held]

    def _interleaved(self, parts: list[Counts]) -> list[Counts]:
        shares = [float(s) if re.fullmatch(r"\d*\.?\d+", s) else 0 for s in self._shares] or [
            1
        ] * len(parts)
        rounds = [len(part) / share for part, share in zip(parts, shares, strict=True) if share]
        count = (min if self._mix == "interleave_under" else max)(rounds or [0])
        return [counts.repeated(p, round(count * s)) for p, s in zip(parts, shares, strict=True)]

    def packed(self, examples: Counts, limit: int) -> list[int] | None:
        if not self._settings.packs:
            return None
        batches = [
            b
            for shard in counts.shards(examples, self._workers)
            for b in counts.in_batches(shard, self._batch)
        ]
        if self._stage.value == "pt":  # what is left over in each batch is lost
            return [limit] * sum(sum(batch) // limit for batch in batches)
        return [length for batch in batches for length in counts.best_fit(batch, limit)]

    def overrides(self, samples: Mapping[DataSource, Path], folder: Path) -> dict[str, Any]:
        entries = {
            path.parent.name: {key: source.entry[key] for key in _MAPPING if key in source.entry}
            | {"file_name": str(path)}
            for source, path in samples.items()
        }
        (folder / INFO).write_text(json.dumps(entries), encoding="utf-8")
        media = self.file.resolve(self.file.get("media_dir", str, self._folder.value).value)
        return {
            "dataset": ",".join(entries),
            "dataset_dir": str(folder),
            "media_dir": str(media),
            **dict.fromkeys(_NOT_IN_A_SAMPLE),
        }
