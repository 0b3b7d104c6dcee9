"""What a trainer's config says about its data. Each trainer has one subclass."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from gpuready.data.rows.sources import DataSource
from gpuready.findings import Finding, failed, warned
from gpuready.plan.run_plan import Method, RunPlan, Setting
from gpuready.trainers.config_file import ConfigFile

if TYPE_CHECKING:
    from gpuready.data.rows.counts import Counts
    from gpuready.data.rows.tokenizer import RowTokenizer
    from gpuready.model.files import ModelFiles
    from gpuready.model.tokenizer import Tokenizer
    from gpuready.trainers.source import Source


class RowRules(ABC):
    title: ClassVar[str]
    release: ClassVar[str]  # the one whose rules these are
    strict_types: ClassVar[bool] = False  # its `datasets` takes one type of value in a column
    new_token_fix: ClassVar[str | None] = None  # for a token that it adds with no embedding row

    def __init__(
        self, file: ConfigFile, method: Method, installed: Source | None, *, guessed: bool
    ):
        """Reads every key that it understands, and opens no data."""
        self.file, self.method, self.installed = file, method, installed
        self.guessed = guessed  # the method, since the config does not say
        self.sources: list[DataSource] = []
        self.faults: list[Finding] = []  # settings that the trainer refuses
        self.removes_duplicates = False
        self.grows_embedding = False
        self.reserved = 0  # tokens of the length limit that no row may use
        self.estimated: str | None = None  # what makes the totals an estimate
        if (
            installed
            and ".".join(map(str, installed.version.release[:2])) != self.release.rpartition(".")[0]
        ):
            self.estimated = f"{self.title} {installed.version}"
        self.read_keys()

    @abstractmethod
    def read_keys(self) -> None: ...

    @abstractmethod
    def tokenizer(self, model: Tokenizer) -> RowTokenizer: ...

    @abstractmethod
    def divide(self, datasets: Sequence[Counts]) -> tuple[Counts, Counts]:
        """The examples of the training sources, as those for training and those held out."""

    def packed(self, examples: Counts, limit: int) -> list[int] | None:
        """The lengths of the sequences after packing, or None if the trainer does not pack."""
        return None

    def model_fault(self, model: ModelFiles) -> Finding | None:
        """If the template cannot work with this model, whatever the rows."""
        return None

    def eval_fault(self, examples: Counts, plan: RunPlan) -> Finding | None:
        return None

    @abstractmethod
    def overrides(self, samples: Mapping[DataSource, Path], folder: Path) -> dict[str, Any]:
        """The keys that make the trainer read only these files. None removes a key."""

    def refuse(self, key: str, detail: str, fix: str) -> None:
        self.faults.append(self.file.fault(key, detail, fix))

    def refuse_name(self, name: Setting[Any], what: str, fix: str) -> None:
        """Without an installed trainer it is only a warning, since another release may have it."""
        version = self.installed.version if self.installed else self.release
        detail = f"{name.key} is {name.value}, and {self.title} {version} has no such {what}"
        report = failed if self.installed else warned
        self.faults.append(report("config.bad-value", detail, fix, name.where))

    def require_eval_size(self, size: Setting[float]) -> None:
        if size.value == 1:
            fix = "use a share below 1, such as 0.05, or a number of rows from 2"
            self.refuse(size.key, f"{size.key} is 1, which is taken as all of the rows", fix)


def held_out(size: float, rows: int) -> int:
    """As `train_test_split` reads a size: a number of rows, or below 1 a share of them."""
    return min(int(size) if size > 1 else math.ceil(size * rows), rows)
