"""One way of turning a dataset's rows into tokens and labels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuready.data.record import Row
from gpuready.data.rows.faults import TOO_LONG, Effect, Fault
from gpuready.workers.token_store import IGNORED_LABEL

if TYPE_CHECKING:
    from gpuready.data.rows.tokenizer import Encoded, RowTokenizer
    from gpuready.model.template import Marked

CONTEXT, TRAINED, CUT = range(3)


class Content(NamedTuple):
    """All that the trainer takes from a row. Two rows with the same are duplicates."""

    prompt: Any  # None for plain text
    answer: Any
    extra: Any = None


@dataclass(slots=True)
class Tokens:
    ids: list[int] = field(default_factory=list)  # before any are cut
    marks: bytearray = field(default_factory=bytearray)  # CONTEXT, TRAINED or CUT for each

    @classmethod
    def of(cls, context: Iterable[int] = (), trained: Iterable[int] = ()) -> Tokens:
        return cls().add(list(context), CONTEXT).add(list(trained), TRAINED)

    @classmethod
    def labelled(cls, ids: list[int], labels: list[int]) -> Tokens:
        marks = bytearray(label != IGNORED_LABEL for label in labels[: len(ids)])
        return cls(ids, marks.ljust(len(ids), b"\0"))

    def add(self, ids: list[int], mark: int, keep: int | None = None) -> Tokens:
        kept = len(ids) if keep is None else min(keep, len(ids))
        self.ids += ids
        self.marks += bytes([mark]) * kept + bytes([CUT]) * (len(ids) - kept)
        return self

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

    def cut(self, limit: int, *, keep_end: bool = False) -> None:
        for tokens in self.sequences:
            tokens.mark(slice(None, -limit) if keep_end else slice(limit, None), CUT)

    def too_long(self, effect: Effect) -> Example:
        self.faults.append(TOO_LONG[effect])
        return self


# Yields once, with all the texts that it needs tokenized, so that many rows share one batch.
Encoding = Generator[Sequence["str | Marked"], "list[Encoded]", list[Example]]


class Format(ABC):
    is_chat = False  # a template adds the special tokens, so one in the text is a slip
    has_labels = True

    tokenizer: RowTokenizer
    limit: int  # tokens in a sequence
    approximate: str | None = None  # why the tokens may differ from the trainer's
    stands_in = False  # the template is not the trainer's at all
    template_warning: Fault | None = None

    def bind(self, tokenizer: RowTokenizer, limit: int) -> str | None:
        """Get ready to encode. Gives the template's name if there is one, or raises a Fault."""
        self.tokenizer, self.limit = tokenizer, limit
        return self.load_template()

    def load_template(self) -> str | None:
        return None

    @abstractmethod
    def read(self, row: Row) -> Content:
        """Needs no tokenizer. Raises a Fault for a row that gets no further."""

    @abstractmethod
    def encode(self, content: Content) -> Encoding: ...
