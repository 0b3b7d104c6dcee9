"""What a trainer's config says about its data. Each trainer has one subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

from gpuready.data.rows.sources import DataSource
from gpuready.data.rows.tokenizer import RowTokenizer
from gpuready.findings import Finding
from gpuready.model.tokenizer import Tokenizer


class RowRules(ABC):
    title: ClassVar[str]
    stores_tokens: ClassVar[bool] = (
        False  # the trainer reads them from the scan, so counts are exact
    )

    def __init__(self) -> None:
        self.sources: list[DataSource] = []
        self.faults: list[Finding] = []  # settings that the trainer refuses
        self.removes_duplicates = False
        self.grows_embedding = False
        self.trains_embedding = False  # beside an adapter, whatever its modules_to_save
        self.reserved = 0  # tokens of the length limit that no row may use
        self.packs = False
        self.held_out = 0.0  # for evaluation: a number of rows, or up to 1 a share of them
        self.resampled: str | None = None  # a key by which it takes only some rows, or some twice

    @abstractmethod
    def fingerprint(self) -> object:
        """Changes whenever the same rows could give other tokens. None if that is unknown."""

    def tokenizer(self, model: Tokenizer) -> RowTokenizer:
        return RowTokenizer(model)

    def ways_to_stop(self, token: str, tokenizer: Tokenizer) -> list[str]:
        """Its own remedies for answers that end in this untrained token."""
        return []
