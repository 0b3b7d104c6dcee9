"""Rows through a format, a batch at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpuready.data.rows.faults import Effect, Fault, Unchecked
from gpuready.data.rows.format import Content, Encoding, Example, Format
from gpuready.data.rows.reader import RawRow, to_json
from gpuready.model.template import Marked, RunawayTemplate, TemplateError

_BATCH = 256
_TYPED_BY_MISTAKE = ("bos_token", "eos_token", "pad_token", "unk_token")
_TEMPLATE_FIX = "correct those rows, or use a chat template that takes them"


class Judged(NamedTuple):
    row: RawRow
    content: Content | None  # None if the row got no further than being read
    examples: list[Example]


def judge(form: Format, rows: Iterable[RawRow], *, encode: bool) -> Iterator[Judged]:
    """Without `encode`, for want of a tokenizer or a template, the examples have no tokens."""
    batch: list[RawRow] = []
    try:
        for row in rows:
            batch.append(row)
            if len(batch) == _BATCH:
                full, batch = batch, []
                yield from _judge_batch(form, full, encode)
    except (Fault, Unchecked):
        yield from _judge_batch(form, batch, encode)  # the rows before the end still count
        raise
    yield from _judge_batch(form, batch, encode)


def _judge_batch(form: Format, rows: list[RawRow], encode: bool) -> list[Judged]:
    results: list[Judged] = []
    texts: list[str | Marked] = []
    waiting: list[tuple[Judged, Encoding, int]] = []
    for row in rows:
        judged = Judged(row, None, [])
        try:
            if row.fault:
                raise row.fault
            judged = Judged(row, content := form.read(row.value), [])
            if encode:
                wanted = next(encoding := form.encode(content))
                waiting.append((judged, encoding, len(wanted)))
                texts += wanted
            else:
                judged.examples.append(Example([]))
        except Fault as fault:
            judged.examples.append(Example([], [fault]))
        except RunawayTemplate as error:
            raise Fault("data.template-error", error.message, _TEMPLATE_FIX, (row.place,)) from None
        except TemplateError as error:
            refused = Fault("data.template-error", error.message, _TEMPLATE_FIX)
            judged.examples.append(Example([], [refused]))
        results.append(judged)
    encoded = iter(form.tokenizer.encode(texts) if texts else ())
    for judged, encoding, count in waiting:
        try:
            encoding.send(list(itertools.islice(encoded, count)))
        except StopIteration as finished:
            judged.examples.extend(finished.value)
        for example in judged.examples:
            example.faults += _slips(form, judged, example) if example.is_kept else ()
    return results


def _slips(form: Format, judged: Judged, example: Example) -> Iterator[Fault]:
    """What is wrong with an example whichever trainer made it."""
    tokenizer = form.tokenizer
    if form.has_labels and not example.faults and not any(t.trained for t in example.sequences):
        yield Fault("data.bad-field", "no token is trained", effect=Effect.SPOILS)
    if any(tokens.ids[:2] == [tokenizer.bos_id] * 2 for tokens in example.sequences):
        reason = f"the tokens begin with {tokenizer.special['bos_token']} twice"
        yield Fault("data.double-bos", reason, "take it out of the text", effect=Effect.NONE)
    if form.is_chat:
        text = to_json(judged.content).decode()
        for token in filter(None, map(tokenizer.special.get, _TYPED_BY_MISTAKE)):
            if token in text:
                reason = f"{token} is typed into the text"
                fix = "remove it; the template adds those that are needed"
                yield Fault("data.special-token", reason, fix, effect=Effect.NONE)
                break
