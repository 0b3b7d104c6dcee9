"""What gpuready needs to know of another trainer. Each has one subclass."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from gpuready.findings import Finding
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import Method, RunPlan, Setting
from gpuready.recipe.recognise import TITLES
from gpuready.trainers import side_files
from gpuready.trainers.config_file import ConfigFile
from gpuready.trainers.schema import Keys, Schema, known_schema
from gpuready.trainers.source import Source

if TYPE_CHECKING:
    from gpuready.data.rows.rules import RowRules
    from gpuready.model.files import ModelFiles
    from gpuready.model.tokenizer import Tokenizer

# Words in the name of a key that bears on memory. They catch keys newer than this code too.
_BEARS_ON_MEMORY = re.compile(
    "offload|parallel|shard|replicat|kernel|liger|unsloth|fp8|qat|quant|gptq|bnb|tiled|galore"
    "|apollo|badam|adam_mini|muon|lisa_|freeze|frozen|dora|rank_pattern|layers_to|selective"
    "|use_kt|mca|mixture_of|memory|device_map|trainer_cls|ref_model$|init_kwargs|image_|video_"
    "|lora_model_dir|adapter_name_or_path|vllm|chunked"
)
_HARMLESS = re.compile("pin_memory|skip_memory|keep_in_memory|dataset_shard|shards_to_save")


@dataclass(frozen=True)
class Launch:
    """A trainer's command. Its program is in the environment's scripts folder."""

    words: list[str]
    variables: dict[str, str] = field(default_factory=dict)


class Trainer(ABC):
    name: ClassVar[str]  # of its package too
    row_rules: ClassVar[type[RowRules]]
    revision_keys: ClassVar[tuple[str, ...]] = ("model_revision",)
    model_key = "model_name_or_path"
    drops_unknown_keys = rejects_repeated_keys = checks_types = False
    # Keys that a rehearsal does without, by what they need.
    several_processes: ClassVar[tuple[str, ...]]
    real_weights: ClassVar[tuple[str, ...]]
    only_on_gpu: ClassVar[tuple[str, ...]]
    path_keys: ClassVar[tuple[str, ...]] = ()  # others that it keeps, and that name a file

    def __init__(self, file: ConfigFile, method: str | None, source: Source | None):
        """`method` is what --method says, and `source` is None if the trainer is not installed."""
        self.file, self.named_method, self.source = file, method, source
        self.conflicts: list[Finding] = []  # found by `plan`

    @property
    def title(self) -> str:
        return TITLES[self.name]

    # The plan

    @property
    @abstractmethod
    def method(self) -> Method: ...

    @property
    def guesses_method(self) -> bool:
        return False

    @property
    def base_model(self) -> str:
        return self.file.get(self.model_key, str, "").value

    @property
    def revision(self) -> str | None:
        revision = self.file[self.file.first(*self.revision_keys)]
        return None if revision in (None, "main") else str(revision)

    @property
    def tokenizer_name(self) -> str | None:
        """If it comes from another folder or repository than the model."""
        return None

    def launcher(self, offered: Hardware) -> side_files.Launcher:
        return side_files.NO_LAUNCHER

    @abstractmethod
    def read(self, hardware: Hardware, launcher: side_files.Launcher) -> RunPlan: ...

    @cached_property
    def rows(self) -> RowRules:
        return self.row_rules(self.file, self.method, self.source, guessed=self.guesses_method)

    def plan(self, offered: Hardware) -> RunPlan:
        launcher = self.launcher(offered)
        plan = self.read(launcher.use(offered), launcher)
        self.rows  # noqa: B018  # which reads the keys that the data checks understand
        self.file.acknowledge(*self.revision_keys)
        self.conflicts = [*launcher.faults(plan.hardware), *self.faults(plan)]
        unread = self.file.unread
        unmodelled = (
            Setting(value, key, self.file.place(key), is_default=False)
            for key in unread
            if _BEARS_ON_MEMORY.search(key) and not _HARMLESS.search(key)
            if (value := self.file.values[key]) and (value is True or value != 1)
        )
        return replace(plan, unchecked_keys=unread, unmodelled=(*plan.unmodelled, *unmodelled))

    # What it refuses

    @abstractmethod
    def faults(self, plan: RunPlan) -> Iterable[Finding]:
        """Settings that it refuses, alone or together."""

    def newer_faults(self, plan: RunPlan) -> Iterable[Finding]:
        """Those that the newest release we know refuses, and an older one may not."""
        return ()

    def model_faults(
        self, plan: RunPlan, model: ModelFiles, tokenizer: Tokenizer
    ) -> Iterable[Finding]:
        """Those that it refuses for this model."""
        return ()

    def enforced_versions(self) -> list[str]:
        """Requirements that it checks as it starts, which can differ from its metadata."""
        return []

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
        """For one that the trainer does not know, and that resembles no other."""
        return "remove it"

    @cached_property
    def known(self) -> Schema:
        return known_schema(self.name)

    # Starting it

    @abstractmethod
    def launch(self, config: str, hardware: Hardware) -> Launch | None:
        """How a user starts this run. None if it takes a script of their own."""

    @abstractmethod
    def trial_launch(self, config: str) -> Launch | None:
        """The arguments for Python that do as that command does, in one process."""

    @abstractmethod
    def trial_changes(self, plan: RunPlan, on_gpu: bool) -> dict[str, Any]:
        """For two steps that write only under the working folder. None removes a key."""

    def trial_needs_sdpa(self, plan: RunPlan, on_gpu: bool) -> bool:
        """A rehearsal is offline, so it cannot fetch a kernel from the Hub."""
        kind = plan.attention.value or "sdpa"
        packages = self.source.environment.packages if self.source else ()
        is_local = "flash" not in kind or (kind == "flash_attention_2" and "flash-attn" in packages)
        return kind not in ("sdpa", "eager") and not (on_gpu and is_local and "/" not in kind)
