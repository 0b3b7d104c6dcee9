"""A dataset that a config names, and what reads its rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from gpuready.data.record import Row
from gpuready.data.rows.faults import Fault
from gpuready.data.rows.format import Format
from gpuready.findings import Place
from gpuready.plan.run_plan import Setting


class RawRow(NamedTuple):
    file: str
    line: int
    value: Row
    size: int = 0  # in bytes, as JSON
    fault: Fault | None = None


class Reader(ABC):
    """Raises a Fault where the trainer could not read on, and Unchecked where only we cannot."""

    name: Setting[str]
    bytes_to_download = 0

    @abstractmethod
    def rows(self) -> Iterator[RawRow]: ...

    @abstractmethod
    def fingerprint(self) -> object:
        """Changes whenever the rows could. None if that cannot be known without reading them."""

    def places(self, rows: Sequence[tuple[str, int]]) -> list[Place]:
        """Where a user finds the rows of those files and lines."""
        return [Place(file, line) for file, line in rows]

    @cached_property
    def first_row(self) -> Row | None:
        """None if not one is readable."""
        if next(self.rows(), None) is None:
            reason = f"{self.name.value} has no rows"
            raise Fault("data.missing", reason, "give it rows", self.name.where)
        return next((row.value for row in self.rows() if not row.fault), None)


@dataclass(frozen=True, kw_only=True, eq=False)
class DataSource:
    name: Setting[str]
    # Both may raise a Fault or Unchecked. They are called only when the data is wanted.
    open: Callable[[], Reader]
    choose_format: Callable[[Row | None], Format]  # from the first row, if there is one to see
    is_eval: bool = False
    entry: Any = None  # what another file than the config says of it
