"""Rows through a format, a batch at a time, and the faults that any trainer's examples can have."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from re import Pattern
from typing import NamedTuple

from gpuready.data.rows.faults import Effect, Fault, Unchecked
from gpuready.data.rows.format import Content, Example, Format
from gpuready.data.rows.sources import RawRow
from gpuready.data.template_probes import any_of

_BATCH_ROWS, _BATCH_BYTES = 256, 1_000_000  # tokenizing takes over 100 bytes for each of text
_UNTRAINED = Fault("data.bad-field", "no token is trained", effect=Effect.SPOILS)


class Judged(NamedTuple):
    row: RawRow
    content: Content | None  # None if the row got no further than being read
    examples: list[Example]


class Judge:
    def __init__(self, form: Format, *, encodes: bool):
        """Without `encodes`, for want of a tokenizer or a template, examples have no tokens."""
        self._form, self._encodes = form, encodes

    def rows(self, rows: Iterable[RawRow]) -> Iterator[Judged]:
        batch: list[RawRow] = []
        size = 0
        try:
            for row in rows:
                batch.append(row)
                if len(batch) == _BATCH_ROWS or (size := size + row.size) >= _BATCH_BYTES:
                    full, batch, size = batch, [], 0
                    yield from self._batch(full)
        except (Fault, Unchecked):
            yield from self._batch(batch)  # the rows before the end still count
            raise
        yield from self._batch(batch)

    def _batch(self, rows: list[RawRow]) -> list[Judged]:
        results = list(map(self._read, rows))
        read = [(judged, judged.content) for judged in results if judged.content]
        contents = [content for _, content in read]
        found = (
            self._form.encode_batch(contents) if self._encodes else [[Example([])] for _ in read]
        )
        for (judged, content), examples in zip(read, found, strict=True):
            judged.examples.extend(examples)
            for example in (example for example in examples if example.is_kept):
                example.faults += self._form.remarks(content)
                example.faults += self._token_faults(content, example) if self._encodes else ()
        return results

    def _read(self, row: RawRow) -> Judged:
        try:
            if row.fault:
                raise row.fault
            return Judged(row, self._form.read(row.value), [])
        except Fault as fault:
            return Judged(row, None, [Example([], [fault])])

    def _token_faults(self, content: Content, example: Example) -> Iterator[Fault]:
        form, tokenizer = self._form, self._form.tokenizer
        if form.has_labels and not example.faults and not any(t.trained for t in example.sequences):
            yield _UNTRAINED
        if any([*tokens.ids[:2]] == [tokenizer.bos_id] * 2 for tokens in example.sequences):
            reason = f"the tokens begin with {tokenizer.special['bos_token']} twice"
            fix = "remove one, from the text or the chat template"
            yield Fault("data.double-bos", reason, fix, effect=Effect.NONE)
        if typed := self._special_tokens.search(form.typed_text(content)):
            reason = f"{typed[0]} is typed into the text"
            fix = "remove it; the template adds those that are needed"
            yield Fault("data.special-token", reason, fix, effect=Effect.NONE)

    @cached_property
    def _special_tokens(self) -> Pattern[str]:
        tokenizer = self._form.tokenizer
        special = {*tokenizer.model.control_tokens.values(), tokenizer.eos}
        return any_of(special - {*self._form.typed_on_purpose})
