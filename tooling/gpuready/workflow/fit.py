"""`fit`: the cards that can tune a model, with the settings for each, the cheapest first."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from gpuready.base import system
from gpuready.base.console import WIDTH, plural
from gpuready.base.errors import UserError
from gpuready.catalog.prices import Prices, read_prices
from gpuready.data.encode import EncodedRow, Encoder
from gpuready.data.formats import Columns
from gpuready.data.record import BadRow, Row
from gpuready.data.sources import open_source, require_data
from gpuready.machine.environment import Environment
from gpuready.machine.gpu import Gpu
from gpuready.machine.proofs import Proofs
from gpuready.machine.target import Target
from gpuready.model.files import ModelFiles, open_model
from gpuready.model.tokenizer import Tokenizer
from gpuready.plan import choices
from gpuready.plan.choices import Choice
from gpuready.plan.estimate.work import Sequences, Unknown
from gpuready.plan.hardware import Hardware
from gpuready.plan.jobs import has_experts
from gpuready.plan.precision import overflows_fp16, saved_bits
from gpuready.plan.run_plan import RunPlan
from gpuready.plan.sizing import Rows, Sizing
from gpuready.plan.smaller import SmallerRun
from gpuready.project import Project
from gpuready.recipe.document import Document
from gpuready.trainers import side_files
from gpuready.trainers.config_file import ConfigFile
from gpuready.trainers.trl import plan as trl

Settings = dict[str, Any]  # in TRL's keys, most of which are also transformers' TrainingArguments

_LENGTH, _TOKENS, _LONGEST_UNASKED = 2048, 10_000_000, 8192
_COUNTS = (1, 2, 4, 8)
_SHOWN = 4  # for each method
_ROWS_AT_ONCE = 500
_SEE_WHY = "`gpuready prepare` says what is wrong with its rows, and converts other layouts"
_TITLES = {"qlora": "QLoRA", "lora": "LoRA", "full": "Full tuning"}
_FSDP = {"fsdp": "full_shard auto_wrap", "fsdp_config": {"cpu_ram_efficient_loading": True}}


@dataclass(frozen=True)
class Question:
    model: str
    methods: tuple[str, ...]
    length: int | None
    batch: int
    tokens: int | None
    data: str | None


@dataclass(frozen=True)
class Answer:
    question: Question
    length: int
    tokens: int
    choices: list[Choice]  # the cheapest first
    prices: Prices

    def to_json(self) -> dict[str, object]:
        return {
            "model": self.question.model,
            "length": self.length,
            "batch": self.question.batch,
            "tokens": self.tokens,
            **choices.to_json(self.choices, self.prices),
        }

    def describe(self, verbose: bool) -> str:
        question = self.question
        parts = [
            f"{question.model}: {self.tokens:,} tokens, in steps of"
            f" {plural(question.batch, 'row')} of up to {self.length:,}"
        ]
        for method in question.methods:
            every = [choice for choice in self.choices if choice.method == method]
            shown = every if verbose or len(question.methods) == 1 else every[:_SHOWN]
            table = choices.as_table(shown, [_in_brief(choice.settings) for choice in shown])
            rest = f", and {len(every) - len(shown)} more under --verbose" * (every != shown)
            none = f": no machine of up to {_COUNTS[-1]} cards holds it"
            parts.append(_TITLES[method] + (f"{rest}:\n{table}" if every else none))
        if self.choices:
            first = self.choices[0]
            keys = textwrap.indent(yaml.safe_dump(first.settings, sort_keys=False).rstrip(), "  ")
            heading = f"For {_TITLES[first.method]} on {first.cards}, in TRL's keys:"
            parts.append(f"{heading}\n{keys}")
            note = choices.price_note(self.prices) or "There are no prices, so no costs."
            note += (
                " A run can take 0.75 to 1.5 times as long. The loss is taken to be fused, as"
                " TRL's is; `gpuready preflight` judges your own config or script."
            )
            parts.append(textwrap.fill(note, WIDTH))
        return "\n\n".join(parts)


def _in_brief(settings: Any) -> str:
    words = [f"batch {settings['per_device_train_batch_size']}"]
    words += ["ckpt"] * settings["gradient_checkpointing"]
    words += ["adam8"] * (settings["optim"] == "adamw_8bit")
    return " ".join(words + ["fsdp"] * ("fsdp" in settings) + ["fp16"] * settings["fp16"])


def answer(question: Question, prices: str | None, target: Target) -> Answer:
    # Its state goes to the user's cache, so that nothing is left in the working folder.
    project = Project(Path.cwd(), state_in=system.cache_folder() / "fit")
    known_prices = read_prices(prices, may_fetch=True)
    name = question.model
    name = str(Path(name).parent) if Path(name).name == "config.json" else name
    model = open_model(project, name, needs_weights=False)
    rows = _rows(question, project, model)
    assert rows.sequences
    environment = Environment(target.interpreter)
    sizing = Sizing(lambda: Proofs(project, environment), lambda: model)
    search = _Search(replace(question, model=name), sizing, rows, known_prices)
    try:
        found = choices.cheapest_first(search.choices())
    except Unknown as reason:
        fix = "name the original model, and with --python an environment whose transformers has it"
        raise UserError(f"{question.model} cannot be sized: {reason}", fix) from reason
    tokens = question.tokens or (rows.sequences.tokens if question.data else _TOKENS)
    return Answer(question, rows.longest, tokens, found, known_prices)


def _rows(question: Question, project: Project, model: ModelFiles) -> Rows:
    context = model.config.get("max_position_embeddings") or model.config.get("n_positions")
    if question.data is None:
        length = question.length or min(_LENGTH, context or _LENGTH)
        count = math.ceil((question.tokens or _TOKENS) / length)
        return Rows(length, length, Sequences({length: count}, count * length, count * length))
    lengths = Counter(_lengths(question.data, project, model))
    if not lengths:
        raise UserError(f"{question.data} has no row that can be trained on", _SEE_WHY)
    tokens = sum(length * count for length, count in lengths.items())
    limit = question.length or min(_LONGEST_UNASKED, context or _LONGEST_UNASKED)
    sequences = Sequences(lengths, tokens, tokens).cut(limit)
    longest = max(max(sequences.lengths), 2)
    return Rows(longest, longest, sequences)


def _lengths(data: str, project: Project, model: ModelFiles) -> Iterator[int]:
    """Rows that cannot be read are left out, as `prepare` leaves them."""
    require_data(source := open_source(project, data))
    columns, encoder = Columns(), Encoder(Tokenizer(model.folder), completions_only=False)

    def converted() -> Iterator[Row]:
        for _, record in source.records(columns):
            try:
                yield columns.convert_record(record)
            except BadRow:
                continue

    rows = converted()
    while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        yield from (len(row.ids) for row in encoder.encode(some) if isinstance(row, EncodedRow))


@dataclass(frozen=True)
class _Search:
    question: Question
    sizing: Sizing
    rows: Rows
    prices: Prices

    def choices(self) -> Iterator[Choice]:
        """For each method and card, the fewest cards that hold it, with the fastest settings."""
        cards, config = choices.cards_to_try(self.prices), self.sizing.model.config
        methods = self.question.methods
        if "quantization_config" in config:
            if saved_bits(config) != 4 or "qlora" not in methods:
                raise Unknown("it was saved quantized, and only a 4-bit one can be, with QLoRA")
            methods = ("qlora",)
        wanted = [
            (method, card) for method in methods for card in cards if self._suits(method, card)
        ]
        plans = (
            self._plan(settings, card, 1)
            for method, card in wanted
            for settings in self._ways(method, card, 1)
        )
        self.sizing.trace(plans, self.rows)
        for method, card in wanted:
            counts = (count for count in _COUNTS if self.question.batch % count == 0)
            fitting = (self._fastest(method, card, count) for count in counts)
            if choice := next(filter(None, fitting), None):
                yield choice

    def _suits(self, method: str, card: Gpu) -> bool:
        """In fp16 only an adapter can train, and not on every model."""
        in_fp16 = method != "full" and not overflows_fp16(self.sizing.model.config)
        return in_fp16 or Hardware((card,)).has_bf16

    def _ways(self, method: str, card: Gpu, count: int) -> Iterator[Settings]:
        """With a batch of one row. Each needs less memory than the one before."""
        has_bf16 = Hardware((card,)).has_bf16
        settings: Settings = {
            "model_name_or_path": self.question.model,
            "dtype": "bfloat16" if has_bf16 else "float16",
            "bf16": has_bf16,
            "fp16": not has_bf16,
            "max_length": self.rows.longest,
            "per_device_train_batch_size": 1,
            "gradient_accumulation_steps": self.question.batch // count,
            "gradient_checkpointing": False,
            "optim": "adamw_torch_fused",
        }
        if method != "full":
            settings |= {"use_peft": True, "lora_r": 16, "lora_target_modules": "all-linear"}
            if has_experts(self.sizing.model):  # peft refuses dropout on them
                settings["lora_dropout"] = 0.0
        if method == "qlora":
            settings |= {"load_in_4bit": True, "use_bnb_nested_quant": True}
        if count > 1:
            settings |= _FSDP
            settings |= {"bnb_4bit_quant_storage": settings["dtype"]} if method == "qlora" else {}
        yield settings
        yield (settings := settings | {"gradient_checkpointing": True})
        if method == "full" and count == 1:
            yield settings | {"optim": "adamw_8bit"}

    def _plan(self, settings: Settings, card: Gpu, count: int) -> RunPlan:
        """As the preflight would read those settings from a file."""
        file = ConfigFile(Path("fit"), Document(settings, {}, ()))
        hardware = Hardware((card,) * count)
        plan = trl.read(file, hardware, side_files.NO_LAUNCHER, "sft", fused=True, resumes=False)
        assert self.rows.sequences
        epochs = (
            (self.question.tokens or 0) / self.rows.sequences.tokens if self.question.data else 1
        )
        return replace(
            plan, schedule=replace(plan.schedule, epochs=plan.schedule.epochs.to(epochs or 1))
        )

    def _fastest(self, method: str, card: Gpu, count: int) -> Choice | None:
        each_gpu = self.question.batch // count
        found: list[Choice] = []
        for settings in self._ways(method, card, count):
            if found and settings["optim"] == "adamw_8bit":  # it changes the result
                break
            plan = self._plan(settings, card, count)
            for size in (size for size in range(1, each_gpu + 1) if each_gpu % size == 0):
                run = SmallerRun(plan.with_batch(size))
                if not (memory := self.sizing.memory(run.plan, self.rows)).fits_easily(
                    card.total or 0
                ):
                    break
                batch = {
                    "per_device_train_batch_size": size,
                    "gradient_accumulation_steps": each_gpu // size,
                }
                time, offer = self.sizing.time(run, self.rows), self.prices.of(card, count)
                found.append(Choice(card, count, method, settings | batch, memory, time, offer))
        seconds = [choice.time.seconds if choice.time else math.inf for choice in found]
        # A larger batch is worth its memory only if it is clearly faster.
        return next(
            (c for c, s in zip(found, seconds, strict=True) if s <= 1.02 * min(seconds)), None
        )
