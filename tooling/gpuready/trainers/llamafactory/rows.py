"""LLaMA-Factory's datasets: how they are named, and what becomes of a long row."""

from __future__ import annotations

import ast
import json
import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuready.base import textfile
from gpuready.base.commands import short_path
from gpuready.base.suggestions import suggest
from gpuready.data.record import Row
from gpuready.data.rows.common import CommonFormat, Long, Template
from gpuready.data.rows.faults import Fault, Unchecked
from gpuready.data.rows.reader import Location, Selection
from gpuready.data.rows.tokenizer import RowTokenizer
from gpuready.findings import Place, failed
from gpuready.plan.run_plan import Setting
from gpuready.trainers.config_file import Amount, Count
from gpuready.trainers.config_rows import ConfigRows, missing
from gpuready.trainers.llamafactory.plan import is_v1
from gpuready.trainers.llamafactory.rows_shapes import FORMATTINGS, Entry

if TYPE_CHECKING:
    from gpuready.model.tokenizer import Tokenizer
    from gpuready.trainers.source import Source

# As in `release`. An installed LLaMA-Factory is asked instead.
TEMPLATES = """
    aeva alpaca bailing bailing_v2 breeze chatglm3 chatml chatml_de cohere cpm4 dbrx deepseek
    deepseek3 deepseekcoder deepseekr1 default dots_ocr empty ernie ernie_nothink ernie_vl exaone
    falcon falcon_h1 fewshot gemma gemma2 gemma3 gemma3n gemma4 gemma4n glm4 glm4_5v glm4_7 glm4_moe
    glm4v glm_ocr glmz1 gpt_oss granite3 granite3_vision granite4 hunyuan hunyuan_small hy3 index
    intern2 intern_s1 intern_vl keye_vl kimi_vl lfm2 lfm2_vl llama2 llama2_zh llama3 llama4 llava
    llava_next llava_next_llama3 llava_next_mistral llava_next_qwen llava_next_video
    llava_next_video_mistral llava_next_video_yi llava_next_yi mimo mimo_v2 mimo_vl minicpm_o
    minicpm_v minicpm_v_4_6 minimax1 minimax2 ministral ministral3 mistral mistral_small mllama
    moonlight olmo openchat openchat-3.6 opencoder paligemma paligemma_chat phi phi4 phi4_mini
    phi_small pixtral qwen qwen2_audio qwen2_omni qwen2_vl qwen3 qwen3_5 qwen3_5_nothink qwen3_6
    qwen3_nothink qwen3_omni qwen3_omni_nothink qwen3_vl qwen3_vl_nothink sailor seed_coder seed_oss
    smollm smollm2 solar starchat telechat2 vicuna video_llava xuanyuan yi yi_vl youtu youtu_vl yuan
    zephyr
""".split()  # noqa: SIM905
INFO = "dataset_info.json"
_BUILDERS = {".arrow": "arrow", ".csv": "csv", ".json": "json", ".jsonl": "json",
             ".parquet": "parquet", ".txt": "text"}  # fmt: skip


class FactoryRows(ConfigRows):
    title, release = "LLaMA-Factory", "0.9.5"

    def read_keys(self) -> None:
        file = self.file
        if is_v1(file):
            why = Unchecked("train_dataset is of the v1 layout, whose rows are not read")
            self.add_unread(file.setting("train_dataset", str(file["train_dataset"])), why)
        self._stage = file.get("stage", str, "sft")
        self._template_name = file.get("template", str, "")
        self._trains_prompt = file.flag("train_on_prompt").value
        self._masks_history = file.flag("mask_history").value
        self.reserved = int(file.flag("neat_packing").value or file.flag("packing").value)
        packs = bool(self.reserved) or file.flag("packing", self._stage.value == "pt").value
        self.packs = packs and self._stage.value in ("sft", "pt")
        self._added = [*self._names("add_tokens"), *self._names("add_special_tokens")]
        self.grows_embedding = file.flag("resize_vocab").value or bool(self._added)
        # It saves the embedding with the adapter once it has resized it, unless told what to save.
        self.trains_embedding = bool(
            (self.grows_embedding and not file["additional_target"])
            or file.values.get("adapter_name_or_path")
        )
        file.acknowledge("preprocessing_batch_size", "preprocessing_num_workers")
        self._most_rows = file.get("max_samples", Count, None).value
        self._streams = file.flag("streaming").value
        self._folder = file.get("dataset_dir", str, "data")
        self._tokenized = file.get("tokenized_path", str, "")
        self._mixes = file.get("mix_strategy", str, "concat").value != "concat"
        self.resampled = "mix_strategy" if self._mixes and self._names("dataset")[1:] else None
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
        file, name, size = self.file, self._template_name, self.file.get("val_size", Amount, 0.0)
        if not file["dataset"]:
            self.refuse("dataset", "no dataset is named", f"set dataset to a name in {INFO}")
        names = [*registered_templates(self.installed)] if self.installed else TEMPLATES
        if name.value and names and name.value not in names:
            self.refuse_name(name, "template", suggest(name.value, names))
        for key, other, clash in (
            ("val_size", "eval_dataset", size.value and file["eval_dataset"]),
            ("mask_history", "train_on_prompt", self._masks_history and self._trains_prompt),
            ("max_samples", "streaming", self._most_rows and self._streams),
        ):
            if clash:
                self.refuse(key, f"{key} and {other} are both set", "take one of them out")
        if not self._streams:
            self.hold_out(size)
        elif 0 < size.value < 1:
            detail = "with streaming, val_size cannot be a share"
            self.refuse("val_size", detail, "give a number of rows")
        shares = self._names("interleave_probs")
        if shares and not (self._mixes and len(shares) == len(self._names("dataset"))):
            detail = "interleave_probs needs an interleaving mix_strategy, and one share a dataset"
            self.refuse("interleave_probs", detail, "set them so, or take it out")
        by_strategy = file["eval_strategy"] not in (None, False, "no")
        key = "do_eval" if file.flag("do_eval").value else "eval_strategy" if by_strategy else ""
        if key and not (size.value or file["eval_dataset"]):
            fix = f"set val_size or eval_dataset, or take {key} out"
            self.refuse(key, f"{key} asks for evaluation, and there is no eval data", fix)

    def _add(self, name: Setting[str]) -> None:
        is_eval = name.key == "eval_dataset"
        try:
            entry = self._entry(name)
        except (Fault, Unchecked) as problem:
            return self.add_unread(name, problem, is_eval)
        self._judge_entry(entry)
        if entry.values.get("num_samples"):
            self.resampled = f"{entry.name}.num_samples"
        take = Selection(
            split=entry.setting("split", str(entry.values.get("split", "train"))),
            keys={"config": f"{entry.name}.subset"},
            is_streamed=self._streams,
            most_rows=self._most_rows,
        )
        at, form = partial(self._locate, entry), partial(self._format, entry)
        return self.add(name, at, take, form, is_eval=is_eval, entry=(entry.values, entry.where))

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
            fix = "correct it, and save it as plain UTF-8"
            raise Fault("data.syntax", reason, fix, (place,)) from None
        listed = entries.items() if isinstance(entries, dict) else ()
        entries = {key: values for key, values in listed if isinstance(values, dict)}
        if name.value not in entries:
            reason = f"{short_path(path)} has no entry {name.value}"
            raise Fault("data.missing", reason, self._instead(name, entries), name.where)
        found = re.search(rf'"{re.escape(name.value)}"\s*:\s*\{{', text)
        where = (Place.of(path, found and text.count("\n", 0, found.start()) + 1),)
        values = entries[name.value]
        if not all(isinstance(values.get(key, {}), dict) for key in ("columns", "tags")):
            reason = f"{name.value}'s columns or tags is not a map"
            raise Fault("data.bad-field", reason, "correct it", where)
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
            where = [*stage.where, *entry.where]
            self.faults.append(failed("config.bad-value", detail, fix, where))

    def _locate(self, entry: Entry) -> Location:
        values = entry.values
        switches = (os.environ.get(f"USE_{hub}_HUB", "") for hub in ("MODELSCOPE", "OPENMIND"))
        if "hf_hub_url" in values and not {"1", "true", "y"} & {*map(str.lower, switches)}:
            name, local = str(values["hf_hub_url"]), self.file.resolve(str(values["hf_hub_url"]))
            config, folder = values.get("subset"), values.get("folder")
            return Location(path=local if local.is_dir() else name, config=config, data_dir=folder)
        for key in ("ms_hub_url", "om_hub_url", "hf_hub_url", "script_url", "cloud_file_name"):
            if key in values:
                raise Unchecked(f"{entry.name}.{key} names a place that gpuready does not read")
        if not (name := str(values.get("file_name") or "")):
            reason = f"{entry.name} has no file_name or hf_hub_url"
            raise Fault("data.missing", reason, "add one", entry.where)
        if not (path := self.file.resolve(self._folder.value) / name).exists():
            fix = f"correct {entry.name}.file_name, which starts at dataset_dir"
            raise Fault("data.missing", f"there is no {short_path(path)}", fix, entry.where)
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        kinds = {_BUILDERS.get(file.suffix) for file in files}
        if len(kinds) != 1 or None in kinds:
            reason = f"{short_path(path)} is not one kind of file out of {', '.join(_BUILDERS)}"
            fix = "rename or unpack it, and keep no other file in a folder"
            raise Fault("data.missing", reason, fix, entry.where)
        return Location(path=path, data_files=[f.name for f in files] if path.is_dir() else None)

    def _format(self, entry: Entry, _: Row | None) -> CommonFormat:
        for media in ("images", "videos", "audios"):
            if entry.columns.get(media):
                raise Unchecked(f"{entry.name}.columns.{media} is set, and only text is read")
        if self.file["split_special_tokens"]:
            raise Unchecked("split_special_tokens changes the tokenizer")
        if (stage := self._stage.value) == "pt":
            return CommonFormat(entry.text, Long.SPLIT if self.packs else Long.CUT)
        if stage not in ("sft", "dpo", "rm", "kto"):
            raise Unchecked(f"rows for stage: {stage} are not checked")
        shape = entry.labelled if stage == "kto" else entry.chat
        long = Long.CUT_START if self._masks_history or self._trains_prompt else Long.CUT_BOTH
        return CommonFormat(shape, long, self._template, trains_prompt=self._trains_prompt)

    def _template(self, tokenizer: RowTokenizer) -> Template:
        """Its own templates are Python. With none named, it makes one from the tokenizer's."""
        if not (name := self._template_name.value) and (own := tokenizer.own_template()):
            return Template("a template made from the tokenizer's", own, is_applied=False)
        return Template(f"LLaMA-Factory's {name or 'empty'} template")

    def tokenizer(self, model: Tokenizer) -> RowTokenizer:
        return RowTokenizer(model, added=self._added)


def registered_templates(installed: Source) -> dict[str, dict[str, ast.expr]]:
    """The arguments of each, by its name."""
    calls = (
        {str(argument.arg): argument.value for argument in node.keywords}
        for node in ast.walk(installed.tree("llamafactory.data.template"))
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("register_template")
    )
    return {str(n.value): call for call in calls if isinstance(n := call.get("name"), ast.Constant)}
