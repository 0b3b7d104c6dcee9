"""A trainer that has a program of its own, which reads one file of keys."""

from __future__ import annotations

import os
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import yaml

from gpuready.base import textfile
from gpuready.base.commands import short_path
from gpuready.base.console import plural
from gpuready.data.rows.faults import Unchecked
from gpuready.findings import Finding, Place, failed, passed, skipped, warned
from gpuready.machine.packages import Packages, parse_version
from gpuready.machine.stack import CORE, FOR_TRACING
from gpuready.model.errors import NoFastTokenizer
from gpuready.model.files import ModelFiles, open_model
from gpuready.model.tokenizer import Tokenizer
from gpuready.observe.run import OUTPUTS, Program
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import Method, RunPlan, Setting
from gpuready.trainers import side_files
from gpuready.trainers.config_file import ConfigFile
from gpuready.trainers.config_rows import ConfigRows
from gpuready.trainers.keys import Misfit, misfits
from gpuready.trainers.schema import Keys, Schema, known_schema
from gpuready.trainers.source import Source
from gpuready.trainers.trainer import Reading, Trainer

# Words in the name of a key that bears on memory. They catch keys newer than this code too.
_BEARS_ON_MEMORY = re.compile(
    "offload|parallel|shard|replicat|kernel|liger|unsloth|fp8|qat|quant|gptq|bnb|tiled|galore"
    "|apollo|badam|adam_mini|muon|lisa_|freeze|frozen|dora|rank_pattern|layers_to|selective"
    "|use_kt|mca|mixture_of|memory|device_map|trainer_cls|ref_model$|init_kwargs|image_|video_"
    "|lora_model_dir|adapter_name_or_path|vllm|chunked"
)
_NAMES_A_PATH = re.compile(r"path|file|dir|config|model|deepspeed|template|tokenizer|checkpoint")
_HARMLESS = re.compile("pin_memory|skip_memory|keep_in_memory|dataset_shard|shards_to_save")


class ConfigTrainer(Trainer):
    imports = FOR_TRACING
    signs: ClassVar[tuple[str, ...]]  # keys, of which each of its files has one
    row_rules: ClassVar[type[ConfigRows]]
    revision_keys: ClassVar[tuple[str, ...]] = ("model_revision",)
    template_keys: ClassVar[tuple[str, ...]]
    token_keys: ClassVar[tuple[str, ...]] = ()  # that add tokens
    cache_keys: ClassVar[tuple[str, ...]] = ()  # that say where it keeps its prepared rows
    model_key = "model_name_or_path"
    drops_unknown_keys = rejects_repeated_keys = checks_types = False

    @classmethod
    def claims(cls, values: dict[str, Any]) -> int:
        if not any(sign in values for sign in cls.signs):
            return 0
        parts = known_schema(cls.name).parts.values()
        return 1 + len(values.keys() & {name for keys in parts for name in keys})

    @cached_property
    def file(self) -> ConfigFile:
        path, document = self.project.recipe_path, self.project.other_config
        assert path
        assert document
        return ConfigFile(path, document)

    # The plan

    @property
    @abstractmethod
    def method(self) -> Method: ...

    @property
    def guesses_method(self) -> bool:
        return False

    def launcher(self, offered: Hardware) -> side_files.Launcher:
        return side_files.NO_LAUNCHER

    @abstractmethod
    def plan(self, hardware: Hardware, launcher: side_files.Launcher) -> RunPlan: ...

    def not_training(self) -> tuple[str, str] | None:
        """For a file that has another use: what follows its name, and the remedy."""
        return None

    def read(self, offered: Hardware) -> Reading:
        file, name = self.file, short_path(self.file.path)
        if refusal := self._refusal(name):
            return Reading(problems=[refusal])
        launcher = self.launcher(offered)
        plan = self.plan(launcher.use(offered), launcher)
        self.rows  # noqa: B018  # which reads the keys that the data checks understand
        file.acknowledge(*self.revision_keys)
        conflicts = [*launcher.faults(plan.hardware), *self.faults(plan), *self._if_as_new(plan)]
        unmodelled = (
            Setting(value, key, file.place(key), is_default=False)
            for key in file.unread
            if _BEARS_ON_MEMORY.search(key) and not _HARMLESS.search(key)
            if (value := file.values[key]) and (value is True or value != 1)
        )
        plan = replace(
            plan,
            title=self.title,
            unchecked_keys=file.unread,
            unmodelled=(*plan.unmodelled, *unmodelled),
        )
        tuning = {"full": "every weight", "other": "another adapter"}.get(plan.adapter)
        guessed = " (--method overrides that)" if self.guesses_method else ""
        summary = (
            f"{name} is for {self.title}: {plan.method}{guessed}, with {tuning or plan.adapter}"
        )
        return Reading(
            plan, list(self._problems()), [*file.side_problems.values(), *conflicts], summary
        )

    def _refusal(self, name: str) -> Finding | None:
        where = [Place.of(self.file.path)]
        try:
            textfile.read_text(self.file.path, 0, only_utf8=True)
        except textfile.NotText as error:
            return failed("config.syntax", error.reason, error.remedy, where)
        empty = None if self.file.values else ("has no keys", "write `key: value` lines in it")
        if other_use := empty or self.not_training():
            return failed("config.not-training", f"{name} {other_use[0]}", other_use[1], where)
        return None

    def _problems(self) -> Iterator[Finding]:
        file = self.file
        for problem in file.document.problems:
            harmless = problem.kind == "duplicate-key" and not self.rejects_repeated_keys
            where = [Place.of(file.path, problem.line)]
            report = warned if harmless else failed
            yield report(f"config.{problem.kind}", problem.detail, problem.fix, where)
        yield from file.problems.values()
        if file[key := self.model_key] in (None, ""):
            yield file.fault(key, f"{key} is missing", f"add {key}")

    # What it refuses

    @abstractmethod
    def faults(self, plan: RunPlan) -> Iterable[Finding]:
        """Settings that it refuses, alone or together."""

    def newer_faults(self, plan: RunPlan) -> Iterable[Finding]:
        """Those that the newest release we know refuses, and an older one may not."""
        return ()

    def _if_as_new(self, plan: RunPlan) -> Iterator[Finding]:
        for fault in self.newer_faults(plan):
            known = self.known.version
            if self.source and self.source.version >= parse_version(known):
                yield fault
            else:
                detail = f"in {self.title} {known}, {fault.detail}"
                yield replace(fault, status="warn", detail=detail)

    # Its keys

    @property
    @abstractmethod
    def parts(self) -> list[str]:
        """The parts of its schema that this file may use, the main one first."""

    @classmethod
    @abstractmethod
    def all_parts(cls, source: Source) -> list[str]: ...

    @classmethod
    @abstractmethod
    def read_keys(cls, source: Source, part: str) -> Keys:
        """Empty if this release keeps them where we do not look."""

    def remedy_for_key(self, key: str) -> str:
        """For one that the trainer does not know, and that has no other name."""
        return "remove it"

    def effect_of_value(self, misfit: Misfit) -> tuple[str, str | None] | None:
        """What it does with a value that is not in its schema, and the remedy. None is no harm."""
        return f"does not take {misfit.value!r:.60} for {misfit.key}", misfit.fix

    @cached_property
    def known(self) -> Schema:
        return known_schema(self.name)

    def judge_keys(self) -> Iterable[Finding]:
        source, values, main = self.source, self.file.values, self.parts[0]
        parts = {part: self.read_keys(source, part) for part in self.parts} if source else {}
        if not (installed := bool(parts.get(main))):
            parts = {part: self.known.parts.get(part, {}) for part in self.parts}
        release = f"{self.title} {source.version if source and installed else self.known.version}"
        if not parts[main]:
            return [skipped(f"{release} has no command for {main} to take keys from")]
        taken = {name: key for part in reversed(parts.values()) for name, key in part.items()}
        found = list(misfits(values, taken, check_types=self.checks_types))
        if self.drops_unknown_keys:  # one that has no value loses nothing
            found = [m for m in found if m.value or (m.fix and m.value is not None)]
        unread = [part for part, keys in parts.items() if not keys]
        doubtful = [m for m in found if unread and m.kind == "key" and not (m.fix or m.path[1:])]
        sure = (self._finding(m, release, installed) for m in found if m not in doubtful)
        findings = list(filter(None, sure))
        if doubtful:
            names, homes = ", ".join(misfit.key for misfit in doubtful), ", ".join(unread)
            findings.append(skipped(f"{names} may be for {homes}, whose keys are unknown"))
        judged = "" if installed else ", the newest that we know"
        return findings or [passed(f"{plural(len(values), 'key')} of {release}{judged}")]

    def _finding(self, misfit: Misfit, release: str, installed: bool) -> Finding | None:
        """Another release than the one that we know may well take it."""
        where = [self.file.document.place(self.file.path, *misfit.path)]
        report = failed if installed else warned
        if misfit.kind == "value":
            effect = self.effect_of_value(misfit)
            return effect and report("config.bad-value", f"{release} {effect[0]}", effect[1], where)
        fix = misfit.fix or self.remedy_for_key(misfit.key)
        if self.drops_unknown_keys:
            return warned("config.unknown-key", f"{release} ignores {misfit.key}", fix, where)
        return report("config.unknown-key", f"{release} rejects {misfit.key}", fix, where)

    # Its model, data and packages

    @cached_property
    def model(self) -> ModelFiles:
        name = self.file.get(self.model_key, str, "").value
        written = self.file[self.file.first(*self.revision_keys)]
        revision = None if written in (None, "main") else str(written)
        return open_model(
            self.project,
            name,
            offline=self.offline,
            revision=revision,
            needs_weights=self.needs_weights,
        )

    @property
    def tokenizer_name(self) -> str | None:
        """If it comes from another folder or repository than the model."""
        return None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if (name := self.tokenizer_name) is None:
            folder = self.model.folder
        elif not (folder := self.project.resolve(name)).is_dir():
            folder = open_model(self.project, name, offline=self.offline).folder
        try:
            return Tokenizer(folder)
        except NoFastTokenizer as error:
            reason = "the model has no tokenizer.json, and we read no other kind"
            raise Unchecked(reason, error.fix) from None

    @cached_property
    def rows(self) -> ConfigRows:
        return self.row_rules(
            self.project,
            self.file,
            self.method,
            self.source,
            guessed=self.guesses_method,
            offline=self.offline,
        )

    def paths(self) -> tuple[list[Path], list[Path]]:
        values, resolve = self.file.values, self.project.resolve
        caches = (path for key in self.cache_keys if isinstance(path := values.get(key), str))
        return [*map(Path, _paths_in(values))], [*map(resolve, caches)]

    def missing(self, packages: Packages) -> list[str]:
        if self.name not in packages:
            return [self.name]
        core = (demand for demand in packages.requirements(self.name) if demand.name in CORE)
        return [f"{item.name}{item.specifier}" for item in core if item.name not in packages]

    # Its rehearsal

    @abstractmethod
    def arguments(self, config: str, flags: Mapping[str, Any]) -> list[str] | None:
        """For Python, to do in one process what its command does. The flags override the file."""

    def turned_off(self, plan: RunPlan) -> dict[str, Any]:
        """What a small copy in one process cannot do, and the observer does not see to itself."""
        return {}

    def redirected(self, plan: RunPlan) -> dict[str, Any]:
        """Every key that says where to write, whether or not the file has it."""
        return {plan.output_dir.key: f"{OUTPUTS}/{plan.output_dir.value.name}"}

    def rehearsal(self, plan: RunPlan, python: Path) -> Program | None:
        config, files, written = short_path(plan.config), {}, self.file.values
        if self.project.overrides:  # the file is then not the whole config
            config = f"{OUTPUTS}/config.yaml"
            files[config] = yaml.safe_dump(written, sort_keys=False)
        off = self.turned_off(plan)
        without = [
            key for key, value in off.items() if written.get(key) not in (None, False, value)
        ]
        flags = {key: value for key, value in off.items() if value is not None or key in without}
        if (arguments := self.arguments(config, flags | self.redirected(plan))) is None:
            return None
        return Program([str(python), *arguments], files=files, without=without)

    def setting_for(self, role: Literal["template", "new tokens"]) -> Setting[object] | None:
        keys = self.template_keys if role == "template" else (*self.token_keys, *self.template_keys)
        key = next((key for key in keys if self.file.values.get(key)), keys[0])
        return Setting(self.file.values.get(key), key, self.file.place(key))

    def places_of(self, text: str) -> dict[str, tuple[Place, ...]]:
        named = (word for word in re.findall(r"\w+_\w+", text) if word in self.file.values)
        return {key: self.file.place(key) for key in named}


def _paths_in(value: object, key: str = "") -> Iterator[str]:
    items: Iterable[tuple[str, object]] = ()
    if isinstance(value, dict):
        items = ((key if key == "data_files" else str(name), v) for name, v in value.items())
    elif isinstance(value, list):
        items = ((key, item) for item in value)
    elif isinstance(value, str) and _NAMES_A_PATH.search(key):
        yield os.path.expanduser(value)
    for name, item in items:
        yield from _paths_in(item, name)
