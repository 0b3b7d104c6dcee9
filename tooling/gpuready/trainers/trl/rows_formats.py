"""TRL's dataset formats, which it tells apart by the names of the columns."""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from gpuready.data.record import Row
from gpuready.data.rows import fields
from gpuready.data.rows.faults import Effect, Fault
from gpuready.data.rows.format import CONTEXT, Content, Encoding, Example, RowFormat, Tokens
from gpuready.model.template import ChatTemplate, Marked
from gpuready.trainers.trl import rows_template
from gpuready.trainers.trl.rows_settings import Settings

if TYPE_CHECKING:
    from gpuready.data.rows.tokenizer import Encoded

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_ONLY = "keep only the columns that are meant, with datasets[].columns"


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


class TrlFormat(RowFormat):
    template: ChatTemplate

    def __init__(self, rules: Settings, *, chat: bool):
        self.rules, self.is_chat = rules, chat

    def load_template(self) -> str | None:
        return rows_template.load(self, self.rules) if self.is_chat else None

    def value(self, row: Row, name: str, otherwise: str = "") -> Any:
        """Text or messages, as the first row has it."""
        value = fields.column(row, name, otherwise)
        try:
            found = fields.as_messages(value, name) if self.is_chat else fields.as_text(value, name)
        except Fault as fault:
            if isinstance(value, str | list) and value:
                fault.fix = f"make every column text or every one messages, or {_ONLY}"
            raise
        if isinstance(found, list):
            fields.require_text_only(found)
        return found

    def options(self, row: Row) -> Any:
        """The tools, and the template's own switches."""
        if not self.is_chat:
            return None
        switches = row.get("chat_template_kwargs", {})
        if not isinstance(switches, dict):
            raise fields.wrong_kind("chat_template_kwargs", switches, "an object")
        return fields.decoded(row.get("tools"), "tools") or None, switches

    def render(self, value: Any, options: Any, *, is_prompt: bool = False) -> Marked:
        eos = self.tokenizer.eos
        if not self.is_chat:
            return Marked(value if is_prompt or value.endswith(eos) else value + eos, [])
        tools, switches = options
        marked = self.template.apply(
            value, tools, add_generation_prompt=is_prompt, options=switches
        )
        if self.stands_in and not is_prompt:
            return Marked(marked.text, rows_template.likely_answers(self, value, marked.text))
        return marked

    def ids(self, encoded: Encoded) -> list[int]:
        return encoded.ids if self.is_chat else self.tokenizer.with_special_tokens(encoded.ids)

    def answered(
        self, content: Content
    ) -> Generator[list[Marked], list[Encoded], tuple[int, list[Encoded]]]:
        """The prompt with each answer, and how many tokens they all share with the prompt."""
        wholes = [self.render(content.prompt + answer, content.extra) for answer in content.answer]
        prompt, *encoded = yield [
            self.render(content.prompt, content.extra, is_prompt=True),
            *wholes,
        ]
        return len(os.path.commonprefix([self.ids(one) for one in (prompt, *encoded)])), encoded


class Supervised(TrlFormat):
    def finish(
        self, tokens: Tokens, encoded: Encoded | None = None, turns: Any = ()
    ) -> list[Example]:
        rules, example = self.rules, Example([tokens])
        if encoded and rules.answers_only.value:
            self._keep_answers(example, encoded)
        example.faults += self._odd_roles(turns, tokens) if self.is_chat else []
        stops = self.tokenizer.stop_ids | self.tokenizer.added_ids  # TRL adds the end of a turn
        if self.is_chat and tokens.trained and not (self.stands_in or tokens.has_trained(stops)):
            reason = "no trained token ends the answer, so the model never learns to stop"
            fix = f"set chat_template_path to a template that ends it with {self.tokenizer.eos}"
            fix += " inside {% generation %}" * rules.answers_only.value
            example.faults.append(Fault("data.no-eos", reason, fix, effect=Effect.SPOILS))
        if example.length > self.limit and rules.packing in (None, "bfd"):
            example.cut(self.limit, keep_end=rules.keeps_end and not rules.packing)
            lost = Effect.SPOILS if rules.packing else Effect.DROPS
            example.too_long(Effect.CUTS if tokens.trained else lost)
        elif not tokens.trained and not example.faults and not rules.packing:
            example.faults.append(
                Fault("data.bad-field", "no token is trained", effect=Effect.DROPS)
            )
        return [example]

    def _keep_answers(self, example: Example, encoded: Encoded) -> None:
        tokens, start = example.sequences[0], 0
        for first, last in [*encoded.ranges, (len(tokens.ids), 0)]:
            tokens.mark(slice(start, first), CONTEXT)
            start = last
        if not any(first < last for first, last in encoded.ranges):
            reason = "with assistant_only_loss, it has no assistant's turn to train"
            example.faults.append(
                Fault("data.role-order", reason, "give each row a turn whose role is assistant")
            )

    def _odd_roles(self, turns: list[Row], tokens: Tokens) -> list[Fault]:
        found: list[Fault] = []
        for turn in (turn for turn in turns if turn.get("role") not in _ROLES):
            role, content = turn.get("role"), str(turn.get("content") or "").strip()
            usual = _SHAREGPT_ROLES.get(str(role))
            fix = f"rename it to {usual or 'user or assistant'} in the data"
            if content not in self.tokenizer.decode(tokens.ids):
                reason = f"the chat template leaves out a turn whose role is {role}"
                return [Fault("data.bad-field", reason, fix, effect=Effect.SPOILS)]
            if usual:
                reason = f"TRL gives the role {role} to the chat template as it is"
                found = [Fault("data.bad-field", reason, fix, effect=Effect.NONE)]
        return found


class Whole(Supervised):
    """`messages`, ShareGPT's `conversations`, or plain text."""

    def __init__(self, rules: Settings, column: str | None):
        super().__init__(rules, chat=column is not None)
        self._column = column

    def read(self, row: Row) -> Content:
        if not self._column:
            name = self.rules.text_column
            otherwise = "rename the columns to messages, or to prompt and completion"
            return Content(None, fields.as_text(fields.column(row, name, otherwise), name.value))
        turns = self.value(row, self._column)
        if self._column == "conversations":
            names = {"from": "role", "value": "content"}
            turns = [{names.get(key, key): value for key, value in turn.items()} for turn in turns]
        fields.part(turns[0], "role")
        return Content(turns[:-1], turns[-1:], self.options(row))

    def encode(self, content: Content) -> Encoding:
        value = content.prompt + content.answer if self.is_chat else content.answer
        (encoded,) = yield [self.render(value, content.extra)]
        return self.finish(Tokens.of((), self.ids(encoded)), encoded, value)


class Completion(Supervised):
    def read(self, row: Row) -> Content:
        prompt, answer = self.value(row, "prompt"), self.value(row, "completion", _ONLY)
        return Content(prompt, [answer], self.options(row))

    def encode(self, content: Content) -> Encoding:
        shared, (encoded,) = yield from self.answered(content)
        ids, start = self.ids(encoded), shared if self.rules.masks_prompt else 0
        return self.finish(
            Tokens.of(ids[:start], ids[start:]), encoded, content.prompt + content.answer[0]
        )


class Tokenized(Supervised):
    def read(self, row: Row) -> Content:
        ids = fields.as_token_ids(row["input_ids"], "input_ids")
        masks = [
            "assistant_masks",
            *["completion_mask"] * self.rules.file.flag("completion_only_loss").value,
        ]
        names = ["labels"] if "labels" in row else [name for name in masks if name in row]
        return Content(None, ids, {name: fields.as_token_ids(row[name], name) for name in names})

    def encode(self, content: Content) -> Encoding:
        yield []
        ids, masks = content.answer, content.extra
        if "labels" in masks:
            return self.finish(Tokens.labelled(ids, masks["labels"]))
        marks = bytearray(all(bits) for _, *bits in zip(ids, *masks.values(), strict=False))
        return self.finish(Tokens(ids[: len(marks)], marks))


class Preference(TrlFormat):
    """For DPO and KTO: a row is cut at the end, and dropped if its prompt leaves no room."""

    def __init__(self, rules: Settings, first: Row):
        self._names = (
            ("completion",)
            if rules.method == "kto" and "chosen" not in first
            else ("chosen", "rejected")
        )
        super().__init__(rules, chat=is_chat(first.get(self._names[0])))
        replaced = (
            self.is_chat and isinstance(first.get("prompt"), str) and rules.replaces_text_prompt
        )
        self._has_prompt = self._names == ("completion",) or ("prompt" in first and not replaced)

    def read(self, row: Row) -> Content:
        answers = [self.value(row, name) for name in self._names]
        if self._names == ("completion",):
            fields.column(row, "label")
        if self._has_prompt:
            return Content(self.value(row, "prompt"), answers, self.options(row))
        if not all(answers):
            raise Fault("data.bad-field", "chosen or rejected is empty")
        pairs = enumerate(zip(*answers, strict=False))
        shared = next((n for n, (one, other) in pairs if one != other), min(map(len, answers)) - 1)
        shared -= answers[0][shared - 1] == " " and answers[0][shared] != answers[1][shared]
        return Content(
            answers[0][:shared], [answer[shared:] for answer in answers], self.options(row)
        )

    def encode(self, content: Content) -> Encoding:
        shared, encoded = yield from self.answered(content)
        sequences = [Tokens.of(ids[:shared], ids[shared:]) for ids in map(self.ids, encoded)]
        apart = self.rules.method == "kto"
        examples = [Example([tokens]) for tokens in sequences] if apart else [Example(sequences)]
        for example in examples:
            if example.length > self.limit:
                example.cut(self.limit, keep_end=self.rules.keeps_end)
                fits = shared < self.limit or self.rules.keeps_end
                example.too_long(Effect.CUTS if fits else Effect.DROPS)
        return examples


class Reward(TrlFormat):
    has_labels = False

    def read(self, row: Row) -> Content:
        answers = [self.value(row, name) for name in ("chosen", "rejected")]
        return Content(
            self.value(row, "prompt") if "prompt" in row else None, answers, self.options(row)
        )

    def encode(self, content: Content) -> Encoding:
        wholes = (
            content.prompt + answer if content.prompt else answer for answer in content.answer
        )
        encoded = yield [self.render(whole, content.extra) for whole in wholes]
        example = Example([Tokens.of(self.ids(one)) for one in encoded])
        return [example.too_long(Effect.DROPS) if example.length > self.limit else example]


class Prompt(TrlFormat):
    """For GRPO, which writes its own answers and cuts no prompt."""

    has_labels = False

    def read(self, row: Row) -> Content:
        others = {name: value for name, value in row.items() if name != "prompt"}  # for the rewards
        return Content(self.value(row, "prompt"), others, (None, {}))

    def encode(self, content: Content) -> Encoding:
        (encoded,) = yield [self.render(content.prompt, content.extra, is_prompt=True)]
        return [Example([Tokens.of(self.ids(encoded))])]
