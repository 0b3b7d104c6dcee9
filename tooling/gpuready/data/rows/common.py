"""The shapes that other trainers' rows are mapped to, and the one format that encodes them.

It finds lengths, and which rows are cut or dropped. Only the trainer knows its exact labels.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from gpuready.data.answers import Rendered, Renderer
from gpuready.data.conversation import FLAGS, digest, validate
from gpuready.data.encode import EncodedRow, Encoder
from gpuready.data.record import BadRow, Row
from gpuready.data.rows import fields
from gpuready.data.rows.faults import Effect, Fault, Unchecked
from gpuready.data.rows.format import CUT, TRAINED, Content, Example, Format, Tokens, to_json
from gpuready.data.rows.tokenizer import RowTokenizer
from gpuready.model.named_templates import NAMED_TEMPLATES
from gpuready.model.template import ChatTemplate, RunawayTemplate, TemplateError
from gpuready.workers.token_store import IGNORED_LABEL

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
OWN_TEMPLATE = "the tokenizer's chat template"


def completion(prompt: Any, *answers: Any, **extra: Any) -> Content:
    """All text, or all lists of messages. Two answers are a pair, and may hold the prompt."""
    return Content(prompt, answers, extra)


def conversation(messages: list[Row], **extra: Any) -> Content:
    """`extra` may have `tools` and `chat_template_kwargs`."""
    return completion(messages[:-1], messages[-1:], **extra)


def document(text: str) -> Content:
    return completion(None, text)


def token_ids(row: Row) -> Content:
    names = (name for name in ("input_ids", "labels") if name in row)
    return completion(None, **{name: fields.as_token_ids(row[name], name) for name in names})


def turn(role: str, content: Any) -> Row:
    return {"role": role, "content": content}


class Long(Enum):
    """What a trainer does with a row that is longer than its limit."""

    CUT = auto()  # at the end
    CUT_START = auto()
    CUT_BOTH = auto()  # the prompt and the answer share the room
    DROP = auto()
    STOP = auto()
    SPLIT = auto()
    KEEP = auto()


class Template(NamedTuple):
    name: str
    jinja: ChatTemplate | None = None  # None if only the trainer has it
    is_applied: bool = True  # to each row by the trainer, which therefore meets its errors


@dataclass(eq=False)
class CommonFormat(Format):
    shape: Callable[[Row], Content]
    long: Long
    choose_template: Callable[[RowTokenizer], Template] | None = None  # for messages
    trains_prompt: bool = False
    has_labels: bool = True
    drops_untrained: bool = False  # a row that is cut until nothing is left to learn
    layout: str | None = None  # the name of what the trainer writes around text, and we do not
    typed_on_purpose: Collection[str] = ("<think>", "</think>")

    def load_template(self) -> str | None:
        model = self.tokenizer.changed
        self._encoder = Encoder(model, completions_only=not self.trains_prompt)
        self._added = frozenset(model.backend.get_added_tokens_decoder()) | model.stop_ids
        self._bos = model.special["bos_token"] if model.opening_ids else ""
        chosen = self.choose_template(self.tokenizer) if self.choose_template else None
        lacking = chosen.name if chosen and not chosen.jinja else self.layout
        self.stands_in = bool(lacking)
        self.approximate = (
            f"only the trainer has {lacking}, so another stands in"
            if lacking
            else "gpuready's own encoder counts them"
        )
        if not chosen:
            return None
        chatml = NAMED_TEMPLATES["chatml"].source(self.tokenizer.eos, with_bos=bool(self._bos))
        self.template = (
            chosen.jinja or self.tokenizer.own_template() or self.tokenizer.template(chatml)
        )
        self._renderer = Renderer(model, self.template)
        self._is_applied = chosen.is_applied and not self.stands_in
        return chosen.name

    def read(self, row: Row) -> Content:
        return self.shape(row)

    def digests(self, content: Content) -> tuple[int, int]:
        if content.prompt is None:
            is_blank = any(isinstance(text, str) and not text.strip() for text in content.answer)
            return 0 if is_blank else digest(to_json(content)), 0
        return digest(to_json(content)), digest(b" ".join(to_json(content.prompt).lower().split()))

    def typed_text(self, content: Content) -> str:
        return to_json(content).decode() if self.choose_template else ""

    def remarks(self, content: Content) -> Iterator[Fault]:
        for message in content.answer[0] if self.choose_template else ():
            if usual := SHAREGPT_ROLES.get(role := str(message.get("role"))):
                reason = f"the role {role} is given to the chat template as it is"
                yield Fault("data.bad-field", reason, f"rename it to {usual}", effect=Effect.NONE)

    def encode_batch(self, contents: Sequence[Content]) -> list[list[Example]]:
        rendered = list(map(self._render, contents))
        texts = [text for row in rendered if isinstance(row, list) for text in row]
        encoded = iter(self._encoder.encode_rendered(texts))
        return [
            self._fit(self._example(content, [next(encoded) for _ in row]))
            if isinstance(row, list)
            else [Example([], [row])]
            for content, row in zip(contents, rendered, strict=True)
        ]

    def _render(self, content: Content) -> list[Rendered] | Fault:
        render = self._chat if self.choose_template else self._text
        try:
            return [render(content, answer) for answer in content.answer]
        except RunawayTemplate as error:
            raise Unchecked(error.message) from None
        except TemplateError as error:
            fix = "correct those rows, or use a chat template that takes them"
            return Fault("data.template-error", error.message, fix)

    def _text(self, content: Content, answer: str) -> Rendered:
        eos = self.tokenizer.eos
        prompt = self._bos + (content.prompt or "").removeprefix(self._bos)
        text = prompt + answer.removesuffix(eos) + eos
        return Rendered(text, [(len(prompt) if content.prompt else 0, len(text))], stops=False)

    def _chat(self, content: Content, answer: list[Row]) -> Rendered:
        """A conversation that our own trainer would refuse gets a length, and no answers."""
        given = [*(content.prompt or ()), *answer]
        messages = list(map(_simplified, given))
        tools, options = map(content.extra.get, ("tools", "chat_template_kwargs"))
        with contextlib.suppress(BadRow):
            validate(row := {"messages": messages, "tools": tools, "chat_template_kwargs": options})
            found = self._renderer.render(row)
            *earlier, (start, end) = found.answers
            last = (start, end if found.stops else len(found.text))
            return found._replace(answers=[*earlier, last], stops=True)
        try:
            text = self.template.apply(messages, tools, options=options).text
        except TemplateError as error:
            # Each trainer has its own way with pairs, tools and the parts of a message.
            is_nested = any(isinstance(v, list | dict) for m in given for v in m.values())
            is_certain = self._is_applied and len(content.answer) == 1 and not (tools or is_nested)
            if is_certain or isinstance(error, RunawayTemplate):
                raise
            text = "".join(f"{v}\n" for m in messages for v in m.values()) + str(tools or "")
        return Rendered(text, [(0, len(text))], stops=False)

    def _example(self, content: Content, encoded: list[EncodedRow]) -> Example:
        if not encoded:
            ids = content.extra["input_ids"]
            marks = bytearray(n != IGNORED_LABEL for n in content.extra.get("labels", ids))
            return Example([Tokens(ids, marks[: len(ids)].ljust(len(ids), b"\0"))])
        example = Example([Tokens(row.ids, row.trained) for row in encoded])
        is_known = encoded[0].stops and len(encoded) == 1 and not self.stands_in
        if is_known and self._added.isdisjoint(encoded[0].ids[-3:]):
            reason = "no token ends the answer, so the model never learns to stop"
            fix = f"use a chat template that ends each answer with {self.tokenizer.eos}"
            example.faults.append(Fault("data.no-eos", reason, fix, effect=Effect.SPOILS))
        return example

    def _fit(self, example: Example) -> list[Example]:
        limit, long = self.limit, self.long
        if example.length <= limit or long is Long.KEEP:
            return [example]
        if long in (Long.DROP, Long.STOP):
            return [example.too_long(Effect.DROPS if long is Long.DROP else Effect.STOPS)]
        if long is Long.SPLIT:
            whole = example.sequences[0]
            parts = (slice(start, start + limit) for start in range(0, example.length, limit))
            pieces = (Tokens(whole.ids[part], whole.marks[part]) for part in parts)
            return [Example([piece], example.faults[:]) for piece in pieces if piece.trained]
        for tokens in example.sequences:
            excess, prompt = max(len(tokens.ids) - limit, 0), tokens.marks.find(TRAINED)
            spare = {Long.CUT_START: excess, Long.CUT_BOTH: max(prompt - limit // 2, 0)}
            start = min(spare.get(long, 0), excess)
            tokens.mark(slice(start), CUT)
            tokens.mark(slice(start + limit, None), CUT)
        learns = not self.has_labels or any(tokens.trained for tokens in example.sequences)
        lost = Effect.DROPS if self.drops_untrained else Effect.SPOILS
        return [example.too_long(Effect.CUTS if learns else lost)]


def _simplified(message: Row) -> Row:
    """With its parts joined, and with no nulls or flags that would change what we call trained."""
    kept = {key: value for key, value in message.items() if value is not None and key not in FLAGS}
    if isinstance(parts := kept.get("content"), list):
        parts = [part for part in parts if isinstance(part, dict)]
        if media := {str(part.get("type") or "text") for part in parts} - {"text"}:
            raise Unchecked(f"its messages hold {min(media)} parts, and only text is read")
        kept["content"] = "".join(str(p.get("text") or p.get("content") or "") for p in parts)
    return kept
