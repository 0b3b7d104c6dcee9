"""What gpuready needs to know of a trainer. Ours is one of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from gpuready.base.errors import UserError
from gpuready.findings import Finding, Place
from gpuready.plan.hardware import Hardware
from gpuready.project import Project

# A preflight with no config needs none of these, and importing them would slow `--quick`.
if TYPE_CHECKING:
    from gpuready.base.process import Command
    from gpuready.data.rows.rules import RowRules
    from gpuready.data.scan import DataScan
    from gpuready.machine.environment import Environment
    from gpuready.machine.packages import Packages
    from gpuready.model.files import ModelFiles
    from gpuready.model.tokenizer import Tokenizer
    from gpuready.observe.observation import Observation
    from gpuready.observe.run import Program
    from gpuready.plan.run_plan import RunPlan, Setting
    from gpuready.trainers.source import Source
    from gpuready.workers.messages.observer import Training

NAME_ANOTHER = "name the training config with --config"


class Reading(NamedTuple):
    """What a config file says."""

    plan: RunPlan | None = None  # None if the file describes no run
    problems: Sequence[Finding] = ()  # of the file itself
    conflicts: Sequence[Finding] = ()  # settings that the trainer refuses, alone or together
    summary: str = ""
    awaits_rehearsal: bool = False  # only that can give the plan

    def require_plan(self) -> RunPlan:
        if self.plan is None:
            raise UserError(self.problems[0].detail, self.problems[0].fix)
        return self.plan


@dataclass(frozen=True)
class Launch:
    """A command. Its program is in the environment's scripts folder."""

    words: list[str]
    variables: dict[str, str] = field(default_factory=dict)


class Trainer(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    program: ClassVar[str | None] = None  # that starts a run; None if gpuready does
    package: ClassVar[str | None] = None  # that has that program
    joins_nodes: ClassVar[bool] = False  # its machines meet through our torchrun flags
    has_tested_versions: ClassVar[bool] = True  # we know a set of packages that it works with
    imports: ClassVar[tuple[str, ...]]  # the packages that every run of it imports

    def __init__(
        self, project: Project, offline: bool, environment: Callable[[], Environment | None]
    ):
        self.project, self.offline, self.environment = project, offline, environment
        self.needs_weights = True  # to ask about another machine, config.json is enough
        self._scan: DataScan | None = None

    # Its config

    @classmethod
    def claims(cls, values: dict[str, Any]) -> int:
        """How many keys it knows of a file that is not a recipe, or 0 if that cannot be its own."""
        return 0

    @abstractmethod
    def read(self, offered: Hardware) -> Reading:
        """From files alone. The plan has the part of the hardware that the run would use."""

    @abstractmethod
    def judge_keys(self) -> Iterable[Finding]: ...

    # Its model and data

    @property
    @abstractmethod
    def model(self) -> ModelFiles: ...

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @property
    @abstractmethod
    def rows(self) -> RowRules: ...

    def scan(self, plan: RunPlan) -> DataScan:
        """Made once: only the plan's limit on length bears on it."""
        from gpuready.data.scan import DataScan

        self._scan = self._scan or DataScan(
            self.project, self.rows, plan.max_seq_length, lambda: self.tokenizer
        )
        return self._scan

    def model_config(self) -> dict[str, Any]:
        """Empty if the model cannot be had, which its own check reports."""
        try:
            return self.model.config
        except UserError:
            return {}

    def model_faults(self, plan: RunPlan) -> Iterable[Finding]:
        """Settings that it refuses for this model."""
        return ()

    def paths(self) -> tuple[list[Path], list[Path]]:
        """What its config may name to be read, and to be written beside the output folder."""
        return [], []

    def judge_output(self, plan: RunPlan) -> Finding | None:
        """None if it writes into any folder."""
        return None

    # Its packages

    @cached_property
    def source(self) -> Source | None:
        """Of its package, if that is installed."""
        if not (self.package and (environment := self.environment())):
            return None
        from gpuready.trainers.source import Source

        package = environment.packages.get(self.package)
        return Source(environment, package) if package else None

    @abstractmethod
    def missing(self, packages: Packages) -> list[str]:
        """The requirements of every run of it that are not installed."""

    def enforced_versions(self) -> list[str]:
        """Requirements that it checks as it starts, which can differ from its metadata."""
        return []

    # Running it

    def launch(self, config: str, hardware: Hardware) -> Launch | None:
        """How its program starts this run. None if that takes a script of the user's."""
        return None

    def resume_flags(self, plan: RunPlan) -> tuple[str, ...]:
        """What `train` needs to go on with an unfinished run of this very plan, if there is one."""
        return ()

    def resume_command(self, plan: RunPlan) -> Command | None:
        can_resume = plan.resuming and not plan.resuming.refusal and self.launch("", plan.hardware)
        return self.project.command("train", "--resume") if can_resume else None

    def rehearsal(self, plan: RunPlan, python: Path) -> Program | None:
        """The run itself, with its outputs sent to `observe.run.OUTPUTS`. None if there is none."""
        return None

    def observed(self, seen: Observation, training: Training) -> Trainer:
        """As one of the rehearsal's trainings showed it."""
        return self

    def reword(self, fix: str) -> str:
        """A remedy that is written for a YAML file, as its own user would type it."""
        return fix

    def setting_for(self, role: Literal["template", "new tokens"]) -> Setting[object] | None:
        """What the user wrote that could make the saved model differ from its base in that way."""
        return None

    def places_of(self, text: str) -> dict[str, tuple[Place, ...]]:
        """The config's keys that a message of the trainer's names."""
        return {}
