"""What a trainer's config says about its data. Each trainer has one subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from gpuready.data.rows.counts import Counts, joined
from gpuready.data.rows.sources import DataSource
from gpuready.data.rows.tokenizer import RowTokenizer
from gpuready.findings import Finding
from gpuready.model.files import ModelFiles
from gpuready.model.tokenizer import Tokenizer
from gpuready.plan.run_plan import RunPlan


class RowRules(ABC):
    title: ClassVar[str]
    stores_tokens: ClassVar[bool] = False  # the trainer reads them from the scan
    new_token_fix: ClassVar[str | None] = None  # for a token that it adds with no embedding row

    def __init__(self) -> None:
        self.sources: list[DataSource] = []
        self.faults: list[Finding] = []  # settings that the trainer refuses
        self.removes_duplicates = False
        self.grows_embedding = False
        self.trains_embedding = False  # beside an adapter, whatever its modules_to_save
        self.reserved = 0  # tokens of the length limit that no row may use
        self.estimated: str | None = None  # what makes the totals an estimate

    @abstractmethod
    def fingerprint(self) -> object:
        """Changes whenever the same rows could give other tokens. None if that is unknown."""

    def tokenizer(self, model: Tokenizer) -> RowTokenizer:
        return RowTokenizer(model)

    def divide(self, datasets: Sequence[Counts]) -> tuple[Counts, Counts]:
        """The examples of the training sources, as those for training and those held out."""
        return joined(datasets), joined([])

    def packed(self, examples: Counts, limit: int) -> list[int] | None:
        """The lengths of the sequences after packing, or None if the trainer does not pack."""
        return None

    def model_fault(self, model: ModelFiles) -> Finding | None:
        """If the template cannot work with this model, whatever the rows."""
        return None

    def eval_fault(self, examples: Counts, plan: RunPlan) -> Finding | None:
        return None

    def ways_to_stop(self, token: str, tokenizer: Tokenizer) -> list[str]:
        """Its own remedies for answers that end in this untrained token."""
        return []
