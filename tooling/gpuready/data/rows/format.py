"""One way of turning a dataset's rows into tokens and labels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from gpuready.data.record import Row
from gpuready.data.rows.faults import TOO_LONG, Effect, Fault
from gpuready.data.rows.tokenizer import RowTokenizer

CONTEXT, TRAINED, CUT = range(3)

to_json = msgspec.json.Encoder(enc_hook=str).encode


class Content(NamedTuple):
    """All that the trainer takes from a row. Two rows with the same are duplicates."""

    prompt: Any  # None for plain text
    answer: Any
    extra: Any = None


@dataclass(slots=True)
class Tokens:
    ids: Sequence[int]  # before any are cut
    marks: bytearray  # CONTEXT, TRAINED or CUT for each

    def mark(self, part: slice, mark: int) -> None:
        self.marks[part] = bytes([mark]) * len(self.marks[part])

    def has_trained(self, ids: frozenset[int]) -> bool:
        pairs = zip(reversed(self.ids), reversed(self.marks), strict=True)
        return any(mark == TRAINED and number in ids for number, mark in pairs)

    @property
    def kept(self) -> int:
        return len(self.ids) - self.marks.count(CUT)

    @property
    def trained(self) -> int:
        return self.marks.count(TRAINED)


@dataclass(slots=True)
class Example:
    """A row of the trainer's prepared dataset: one sequence, or the two of a preference pair."""

    sequences: list[Tokens]
    faults: list[Fault] = field(default_factory=list)

    @property
    def length(self) -> int:
        return max((len(tokens.ids) for tokens in self.sequences), default=0)

    @property
    def is_kept(self) -> bool:
        return all(fault.effect not in (Effect.STOPS, Effect.DROPS) for fault in self.faults)

    def too_long(self, effect: Effect) -> Example:
        self.faults.append(TOO_LONG[effect])
        return self


class Format(ABC):
    has_labels = True

    tokenizer: RowTokenizer
    limit: int  # tokens in a sequence
    template: Any = None
    approximate: str | None = None  # why the tokens may differ from the trainer's
    stands_in = False  # the template is not the trainer's at all
    typed_on_purpose: Collection[str] = ()  # special tokens that belong in the text

    def bind(self, tokenizer: RowTokenizer, limit: int) -> str | None:
        """Get ready to encode. Gives the template's name if there is one, or raises a Fault."""
        self.tokenizer, self.limit = tokenizer, limit
        return self.load_template()

    @abstractmethod
    def load_template(self) -> str | None: ...

    @abstractmethod
    def read(self, row: Row) -> Content:
        """Needs no tokenizer. Raises a Fault for a row that gets no further."""

    @abstractmethod
    def encode_batch(self, contents: Sequence[Content]) -> list[list[Example]]:
        """The examples that each row becomes."""

    def remarks(self, content: Content) -> Iterable[Fault]:
        """Faults that need no tokenizer, in a row that could be read."""
        return ()

    @abstractmethod
    def digests(self, content: Content) -> tuple[int, int]:
        """Of the whole row, and of its prompt whatever the case and spacing. 0 is for none."""

    @abstractmethod
    def typed_text(self, content: Content) -> str:
        """The text in which a special token would be a slip."""
