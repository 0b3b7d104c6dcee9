"""How each of LLaMA-Factory's stages encodes and cuts a conversation."""

from __future__ import annotations

import itertools
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from gpuready.data.record import Row
from gpuready.data.rows import fields
from gpuready.data.rows.faults import Effect, Fault
from gpuready.data.rows.format import (
    CONTEXT,
    TRAINED,
    Content,
    Encoding,
    Example,
    RowFormat,
    Tokens,
)
from gpuready.model.template import TemplateError
from gpuready.trainers.llamafactory import rows_template
from gpuready.trainers.llamafactory.rows_entry import Conversation, Entry, Turn
from gpuready.trainers.llamafactory.rows_settings import Settings
from gpuready.trainers.llamafactory.rows_template import CONTENT, Slots

if TYPE_CHECKING:
    from gpuready.data.rows.tokenizer import Encoded


def share_room(prompt: int, answer: int, room: int) -> tuple[int, int]:
    """How much of each is kept. One that takes under half of the room is kept whole."""
    if answer * 2 >= room:
        most = room - prompt if prompt * 2 < room else int(room * (answer / (prompt + answer)))
        answer = min(answer, most)
    return min(prompt, max(room - answer, 0)), answer


class Stage(RowFormat):
    is_chat = True
    template: rows_template.Template

    def __init__(self, rules: Settings, entry: Entry):
        self.rules, self.entry = rules, entry

    def load_template(self) -> str | None:
        name, tokenizer = self.rules.template_name, self.tokenizer
        if self.entry.formatting == "openai":
            self.approximate = "formatting: openai adds a few words to the system prompt"
        if self.rules.template:
            self.template = self.rules.template
            thought, special = "".join(self.template.thought_words), tokenizer.model.control_tokens
            self.typed_on_purpose = [token for token in special.values() if token in thought]
            if absent := [t for t in self.template.single_tokens if tokenizer.id_of(t) is None]:
                reason = (
                    f"the {name.value} template needs the token {absent[0]}, which is not there"
                )
                raise Fault(
                    "model.vocab-mismatch", reason, "set template to this model's own", name.where
                )
        elif name.value:
            self.template, self.stands_in = rows_template.stand_in(tokenizer), True
            why = "cannot be read" if self.rules.installed else "is not installed here"
            self.approximate = f"LLaMA-Factory's {name.value} template {why}, so another stands in"
        elif own := tokenizer.own_template():
            try:
                self.template = rows_template.from_jinja(own, tokenizer)
            except TemplateError as error:
                reason = f"template is not set, and the tokenizer's cannot serve: {error.message}"
                raise Fault("model.no-template", reason, "set template", name.where) from None
            return "a template made from the tokenizer's"
        else:
            self.template = rows_template.EMPTY
        return f"LLaMA-Factory's {name.value or 'empty'} template"

    def read(self, row: Row) -> Content:
        found = self.entry.convert(row)
        self.require_answers(found)
        for role, text in (*found.prompt, *found.answers):
            fields.as_text(text, f"the {role}'s turn")
            if role == "function" and "<" not in text:  # else the calls are among other text
                fields.decoded(text, "a function call")
        if found.tools:
            fields.decoded(fields.as_text(found.tools, "tools"), "tools")
        system = fields.as_text(found.system or "", "the system prompt")
        return Content(found.prompt, found.answers, (system, found.tools or "", found.label))

    def require_answers(self, found: Conversation) -> None:
        entry, wanted = self.entry, 2 if self.entry.is_ranked else 1
        if len(found.answers) == wanted:
            return
        if entry.is_ranked:
            kind = "text" if entry.formatting == "alpaca" else "one message"
            raise entry.skip(
                "data.bad-field", f"chosen and rejected are not each {kind}", "make them so"
            )
        if not (column := entry.columns.get("response")):
            fix = f"set {entry.name}.columns.response; with `columns`, none has a default"
            raise Fault(
                "data.bad-field", "no column is the response", fix, entry.where, Effect.DROPS
            )
        raise entry.skip("data.bad-field", f"{column} is not text", "correct those rows")

    def slots(self, turns: list[Turn], system: str, tools: str) -> list[Slots]:
        """Of each turn, filled in."""
        template, filled = self.template, []
        if tools or any(role == "function" for role, _ in turns):
            self.approximate = (
                self.approximate or "tools and function calls are counted as plain JSON"
            )
        default = self.rules.default_system
        system = (system or (template.default_system if default is None else default)) + tools
        for number, (role, text) in enumerate(turns):
            opening = _fill(template.system, system) if system and not number else []
            if template.system_in_user and opening:
                opening, text = [], f"{opening[0]}{text}"
            slots = {"user": template.user, "observation": template.observation}.get(
                role, template.assistant
            )
            slots = [
                s.replace("{{idx}}", str(number // 2), 1) if isinstance(s, str) else s
                for s in slots
            ]
            filled.append((template.prefix if not number else []) + opening + _fill(slots, text))
        return filled

    def tokenized(
        self, messages: list[Slots]
    ) -> Generator[list[str], list[Encoded], list[list[int]]]:
        """Each slot is tokenized by itself."""
        encoded = iter(
            (yield [slot for slots in messages for slot in slots if isinstance(slot, str)])
        )
        return [
            [
                n
                for slot in slots
                for n in (next(encoded).ids if isinstance(slot, str) else self._token(slot))
            ]
            for slots in messages
        ]

    def _token(self, slot: Any) -> list[int]:
        tokenizer = self.tokenizer
        text = slot.get("token") if isinstance(slot, dict) else tokenizer.special.get(min(slot))
        number = tokenizer.id_of(text or "")
        return [] if number is None else [number]

    def with_thoughts(self, turns: list[Turn], extra: Any, *, only_last: bool) -> list[Slots]:
        """A reasoning template takes out earlier thoughts, and gives an answer an empty one."""
        template, rules, (system, tools, _) = self.template, self.rules, extra
        if not template.reasons:
            return self.slots(turns, system, tools)
        last = len(turns) - 1
        turns = [
            (role, template.without_thought(text))
            if n % 2
            and (rules.thinks is False or (only_last and n < last and not rules.keeps_thoughts))
            else (role, text)
            for n, (role, text) in enumerate(turns)
        ]
        messages = self.slots(turns, system, tools)
        for n in [last] if only_last else range(1, len(turns), 2):
            if not template.has_thought(turns[n][1]):
                if rules.thinks:
                    messages[n].insert(0, template.empty_thought)
                else:
                    messages[n - 1].append(template.empty_thought)
        return messages

    @property
    def last_token(self) -> list[int]:
        return self._token({"eos_token"}) if self.template.efficient_eos else []

    def finish(self, sequences: list[Tokens]) -> list[Example]:
        example, tokenizer = Example(sequences), self.tokenizer
        if any(tokens.kept < len(tokens.ids) for tokens in sequences):
            example.too_long(Effect.CUTS)
        elif not (
            self.stands_in or sequences[0].has_trained(tokenizer.stop_ids | tokenizer.added_ids)
        ):
            reason = "no token ends the answer, so the model never learns to stop"
            fix = "set template to the model's own, or for a base model to default"
            example.faults.append(
                Fault("data.no-eos", reason, fix, self.rules.template_name.where, Effect.SPOILS)
            )
        return [example]


class Supervised(Stage):
    def encode(self, content: Content) -> Encoding:
        rules, end = self.rules, self.last_token
        only_last = rules.masks_history and not rules.keeps_thoughts
        ids = yield from self.tokenized(
            self.with_thoughts(content.prompt + content.answer, content.extra, only_last=only_last)
        )
        pairs = list(zip(ids[::2], ids[1::2], strict=True))
        room, parts = self.limit - len(end), []
        # The turns that come first in this order get the room.
        for number, (prompt, answer) in enumerate(pairs[::-1] if rules.masks_history else pairs):
            asked, answered = share_room(len(prompt), len(answer), room) if room > 0 else (0, 0)
            room -= asked + answered
            part = Tokens().add(prompt, TRAINED if rules.trains_prompt else CONTEXT, asked)
            if end and number and asked:
                part.marks[0] = TRAINED  # as the end of the answer before it
            parts.append(
                part.add(answer, CONTEXT if rules.masks_history and number else TRAINED, answered)
            )
        parts = parts[::-1] if rules.masks_history else parts
        ids_in_order = list(itertools.chain.from_iterable(part.ids for part in parts))
        tokens = Tokens(ids_in_order, bytearray().join(part.marks for part in parts))
        return self.finish([tokens.add(end, TRAINED)])


class LastAnswer(Stage):
    """A preference pair, or for KTO one answer with its label."""

    def require_answers(self, found: Conversation) -> None:
        super().require_answers(found)
        if not self.entry.is_ranked and found.label is None:
            fix = f"name a column of true and false as {self.entry.name}.columns.kto_tag"
            raise self.entry.skip("data.bad-field", "it has no label of true or false", fix)

    def encode(self, content: Content) -> Encoding:
        sides = [
            self.with_thoughts([*content.prompt, answer], content.extra, only_last=True)
            for answer in content.answer
        ]
        ids = yield from self.tokenized([*sides[0][:-1], *(side[-1] for side in sides)])
        prompt = list(itertools.chain.from_iterable(ids[: -len(sides)]))
        answers = [answer + self.last_token for answer in ids[-len(sides) :]]
        asked, answered = share_room(len(prompt), max(map(len, answers)), self.limit)
        return self.finish(
            [Tokens().add(prompt, CONTEXT, asked).add(a, TRAINED, answered) for a in answers]
        )


class Pretraining(RowFormat):
    def __init__(self, rules: Settings, entry: Entry):
        self.rules, self.entry = rules, entry

    def load_template(self) -> None:
        if self.rules.template_name.value and not self.rules.template:
            self.approximate = "the template, which may change the end token, cannot be read here"

    def read(self, row: Row) -> Content:
        return Content(None, fields.as_text(self.entry.convert(row).prompt[0][1], "the text"))

    def encode(self, content: Content) -> Encoding:
        tokenizer = self.tokenizer
        end = "<|end_of_text|>" if self.rules.template_name.value == "llama3" else tokenizer.eos
        ((ids, _),) = yield [content.answer + end]
        if self.rules.packs:
            return [Example([Tokens.of((), ids)])]
        example = Example([Tokens().add(tokenizer.opening + ids, TRAINED, self.limit)])
        return [example.too_long(Effect.CUTS) if example.length > self.limit else example]


def _fill(slots: Slots, text: str) -> Slots:
    return [slot.replace(CONTENT, text, 1) if isinstance(slot, str) else slot for slot in slots]
