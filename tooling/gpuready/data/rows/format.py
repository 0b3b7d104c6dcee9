"""One way of turning a dataset's rows into tokens and labels."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from gpuready.data.conversation import digest
from gpuready.data.record import Row
from gpuready.data.rows.faults import TOO_LONG, Effect, Fault
from gpuready.data.rows.tokenizer import Encoded, RowTokenizer
from gpuready.model.template import Marked, RunawayTemplate, TemplateError
from gpuready.workers.token_store import IGNORED_LABEL

CONTEXT, TRAINED, CUT = range(3)
TEMPLATE_FIX = "correct those rows, or use a chat template that takes them"

to_json = msgspec.json.Encoder(enc_hook=str).encode


class Content(NamedTuple):
    """All that the trainer takes from a row. Two rows with the same are duplicates."""

    prompt: Any  # None for plain text
    answer: Any
    extra: Any = None


@dataclass(slots=True)
class Tokens:
    ids: Sequence[int] = ()  # before any are cut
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
        self.ids = [*self.ids, *ids]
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


class Format(ABC):
    is_chat = False  # a template adds the special tokens, so one in the text is a slip
    has_labels = True

    tokenizer: RowTokenizer
    limit: int  # tokens in a sequence
    template: Any = None  # in the trainer's own form
    approximate: str | None = None  # why the tokens may differ from the trainer's
    stands_in = False  # the template is not the trainer's at all
    template_warning: Fault | None = None
    typed_on_purpose: Collection[str] = ()  # special tokens that belong in the text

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
    def encode_batch(self, contents: Sequence[Content]) -> list[list[Example]]:
        """The examples that each row becomes."""

    def remarks(self, content: Content) -> Iterable[Fault]:
        """Faults that need no tokenizer, in a row that could be read."""
        return ()

    def digests(self, content: Content) -> tuple[int, int]:
        """Of the whole row, and of its prompt whatever the case and spacing. 0 is for none."""
        if content.prompt is None:
            is_blank = isinstance(content.answer, str) and not content.answer.strip()
            return 0 if is_blank else digest(to_json(content)), 0
        asked = b" ".join(to_json(content.prompt).lower().split())
        return digest(to_json(content)), digest(asked)

    def typed_text(self, content: Content) -> str:
        """The text in which a special token would be a slip."""
        return to_json(content).decode() if self.is_chat else ""


# Yields once, with all the texts that it needs tokenized, so that many rows share one batch.
Encoding = Generator[Sequence[str | Marked], list[Encoded], list[Example]]


class RowFormat(Format):
    """A format that is written for one row at a time."""

    _runaway: RunawayTemplate | None = None

    @abstractmethod
    def encode(self, content: Content) -> Encoding: ...

    def encode_batch(self, contents: Sequence[Content]) -> list[list[Example]]:
        results: list[list[Example]] = [[] for _ in contents]
        texts: list[str | Marked] = []
        waiting: list[tuple[list[Example], Encoding, int]] = []
        for content, examples in zip(contents, results, strict=True):
            try:
                if self._runaway:  # each row would take as long to fail
                    raise self._runaway.with_traceback(None)
                wanted = next(encoding := self.encode(content))
            except TemplateError as error:
                self._runaway = error if isinstance(error, RunawayTemplate) else None
                refused = Fault("data.template-error", error.message, TEMPLATE_FIX)
                examples.append(Example([], [refused]))
            except Fault as fault:
                examples.append(Example([], [fault]))
            else:
                waiting.append((examples, encoding, len(wanted)))
                texts += wanted
        encoded = iter(self.tokenizer.encode(texts) if texts else ())
        for examples, encoding, count in waiting:
            try:
                encoding.send(list(itertools.islice(encoded, count)))
            except StopIteration as finished:
                examples += finished.value
        return results
