"""axolotl's dataset types for DPO, ORPO and KTO: each makes a prompt and its answers as text."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

from gpuready.data.record import Row
from gpuready.data.rows import fields
from gpuready.data.rows.faults import Effect, Fault
from gpuready.data.rows.format import Content, Encoding, Example, Tokens
from gpuready.model.named_templates import NAMED_TEMPLATES
from gpuready.trainers.axolotl.rows_base import AxolotlFormat, Entry
from gpuready.trainers.axolotl.rows_chat import message_fields, role_names

PAIR, SINGLE = ("chosen", "rejected"), ("completion",)
# For `chatml.NAME` and `llama3.NAME`: the columns that may hold the prompt, in the order tried.
PROMPT_COLUMNS: dict[tuple[str, ...], dict[str, tuple[str, ...]]] = {
    PAIR: {
        "default": ("prompt", "input", "question", "instruction"),
        "icr": ("input",),
        "intel": ("question",),
        "prompt_pairs": ("prompt",),
        "ultra": ("prompt",),
    },
    SINGLE: {
        "argilla": ("instruction",),
        "intel": ("question",),
        "prompt_pairs": ("prompt",),
        "ultra": ("prompt",),
    },
}


class Preference(AxolotlFormat):
    def __init__(self, entry: Entry, answers: tuple[str, ...]):
        super().__init__(entry)
        self.answers = answers

    def read(self, row: Row) -> Content:
        prompt, answers = self.take(row)
        return Content(prompt, answers, self.label(row) if self.answers == SINGLE else None)

    @abstractmethod
    def take(self, row: Row) -> tuple[Any, list[Any]]: ...

    def label(self, row: Row) -> Any:
        return fields.column(row, "label")

    def texts(self, content: Content) -> tuple[str, list[str]]:
        return content.prompt, content.answer

    def encode(self, content: Content) -> Encoding:
        prompt, answers = self.texts(content)
        if not (prompt and all(answers)):
            raise Fault("data.bad-field", "the prompt or an answer is empty")
        tokenizer = self.tokenizer
        asked, *answered = yield [prompt, *answers]
        # The length is judged before TRL adds its own tokens, and TRL then cuts at the same limit.
        longest = len(asked.ids) + max(len(ids) for ids, _ in answered)
        opening = [] if asked.ids[:1] == tokenizer.opening else tokenizer.opening
        example = Example([])
        for ids, _ in answered:
            example.sequences.append(Tokens.of(opening + asked.ids, tokenizer.ended(ids)))
        example.cut(self.limit)
        if longest > self.limit:
            can_cut = self.excess == "truncate" and len(asked.ids) < self.limit
            lost = Effect.STOPS if self.excess == "raise" else Effect.DROPS
            example.too_long(Effect.CUTS if can_cut else lost)
        return [example]


class Plain(Preference):
    """No `type`, or `passthrough`: the columns are already text."""

    def take(self, row: Row) -> tuple[Any, list[Any]]:
        otherwise = f"set {self.entry.key}.type, such as to chat_template.default"
        prompt, *answers = (
            fields.as_text(fields.column(row, name, otherwise), name)
            for name in ("prompt", *self.answers)
        )
        return prompt, answers


class Formatted(Preference):
    """A `type` that is a map of fields and formats."""

    def take(self, row: Row) -> tuple[Any, list[Any]]:
        system = row.get(self.entry.name("type.field_system", "system").value) or ""
        prompt = self._fill(row, "prompt", system=system)
        return prompt, [self._fill(row, name) for name in self.answers]

    def label(self, row: Row) -> Any:
        return fields.column(row, self.entry.name("type.field_label", "label"))

    def _fill(self, row: Row, name: str, **more: Any) -> str:
        value = fields.column(row, self.entry.name(f"type.field_{name}", name))
        layout = self.entry.name(f"type.{name}_format", f"{{{name}}}")
        try:
            return layout.value.format(**{name: value}, **more)
        except (LookupError, ValueError, AttributeError) as error:
            reason = f"{layout.key} cannot be filled in: {error}"
            raise Fault("config.bad-value", reason, f"use {{{name}}} in it", layout.where) from None


class Tagged(Preference):
    """`chatml.NAME` and `llama3.NAME`, which write that family's tags around a single turn."""

    def __init__(self, entry: Entry, answers: tuple[str, ...], family: str, name: str):
        super().__init__(entry, answers)
        self._tags, self._name = NAMED_TEMPLATES[family], name

    def take(self, row: Row) -> tuple[Any, list[Any]]:
        before, after, end, gap = self._tags
        names = PROMPT_COLUMNS[self.answers][self._name]
        otherwise = f"choose another {self.entry.key}.type"
        asked = fields.column(row, next((n for n in names if n in row), names[0]), otherwise)
        turns = [("system", row["system"])] if row.get("system") else []
        prompt = "".join(f"{before}{r}{after}{t}{end}{gap}" for r, t in [*turns, ("user", asked)])
        answers = []
        for name in self.answers:
            longer = self._name == "default" and name not in row and f"{name}_response" in row
            answer = fields.column(row, f"{name}_response" if longer else name, otherwise)
            if self._name == "ultra" and self.answers == PAIR:
                reply = fields.as_messages(fields.as_messages(answer, name)[1:], f"{name}'s reply")
                answer = fields.part(reply[0], "content")
            answers.append(f"{answer}{end}")
        return f"{prompt}{before}assistant{after}", answers


class Templated(Preference):
    """`chat_template.default`, or with the prompt inside `chosen`, `chat_template.argilla_chat`."""

    is_chat = True

    def __init__(self, entry: Entry, *, prompt_in_chosen: bool):
        super().__init__(entry, PAIR)
        self._prompt_in_chosen, self._fields = prompt_in_chosen, message_fields(entry)
        self._roles = role_names(entry, {r: r for r in ("user", "assistant", "system", "tool")})
        self._columns = [entry.name(f"field_{name}", name) for name in PAIR]
        self._messages = entry.name("field_messages", "messages")

    def load_template(self) -> str:
        return self.load_chat_template()

    def take(self, row: Row) -> tuple[Any, list[Any]]:
        sides = [self._turns(fields.column(row, n), n.value, "assistant") for n in self._columns]
        if self._prompt_in_chosen:
            return sides[0][:-1], [side[-1] for side in sides]
        otherwise = (
            f"set {self.entry.key}.type to chat_template.argilla_chat if chosen has the prompt"
        )
        asked = fields.column(row, self._messages, otherwise)
        return self._turns(asked, self._messages.value, "user"), [side[-1] for side in sides]

    def _turns(self, value: Any, what: str, role_of_text: str) -> list[Row]:
        role_field, content_field = self._fields["role"], self._fields["content"]
        if isinstance(value, str):
            value = {role_field.value: role_of_text, content_field.value: value}
        turns = []
        for message in fields.as_messages([value] if isinstance(value, dict) else value, what):
            # Where axolotl discards the mapping, only a change to the data helps.
            settable = self.entry.accepted is None
            role, content = (
                fields.part(message, name if settable else name.value)
                for name in (role_field, content_field)
            )
            if not isinstance(role, str) or role not in self._roles:
                reason = f"a message in {what} has the role {role}"
                raise Fault("data.bad-field", reason, f"use only {fields.listed(self._roles)}")
            text = fields.as_text(content, f"a message in {what}")
            turns.append({"role": self._roles[role], "content": text})
        return turns

    def texts(self, content: Content) -> tuple[str, list[str]]:
        answers = []
        for answer in content.answer:
            text = self.template.apply([{"role": "user", "content": "\ue000"}, answer]).text
            answers.append(text[text.find(answer["content"]) :].rstrip())
        return self.template.apply(content.prompt, add_generation_prompt=True).text, answers


class Orpo(Preference):
    """`chat_template.argilla`: whole conversations, whose turns are taken to alternate."""

    is_chat = True

    def load_template(self) -> str:
        return self.load_chat_template()

    def take(self, row: Row) -> tuple[Any, list[Any]]:
        chosen, rejected = (
            [fields.as_text(fields.part(message, "content"), f"a message in {name}")
             for message in fields.as_messages(fields.column(row, name), name)]
            for name in PAIR
        )  # fmt: skip
        if len(chosen) % 2:
            raise Fault("data.role-order", "chosen has an odd number of messages")
        turns = [{"role": "system", "content": row["system"]}] if row.get("system") else []
        for number, text in enumerate(chosen[:-1]):
            role, text = ("assistant", text) if number % 2 else ("user", row.get("prompt", text))
            turns.append({"role": role, "content": text})
        return turns, [chosen[-1], rejected[-1]]

    def texts(self, content: Content) -> tuple[str, list[str]]:
        prompt = self.template.apply(content.prompt, add_generation_prompt=True).text
        wholes = ([*content.prompt, {"role": "assistant", "content": a}] for a in content.answer)
        return prompt, [self.template.apply(turns).text[len(prompt) :] for turns in wholes]


class Reward(AxolotlFormat):
    """`bradley_terry.chat_template`: a pair is cut at the end, and never dropped."""

    is_chat, has_labels = True, False

    def load_template(self) -> str:
        return self.load_chat_template()

    def read(self, row: Row) -> Content:
        system, asked, *answers = (fields.column(row, n) for n in ("system", "input", *PAIR))
        turns = [("system", system), ("user", asked)]  # even an empty one
        return Content([{"role": role, "content": text} for role, text in turns], answers)

    def encode(self, content: Content) -> Encoding:
        wholes = ([*content.prompt, {"role": "assistant", "content": a}] for a in content.answer)
        encoded = yield [self.template.apply(turns).text for turns in wholes]
        example = Example([Tokens.of(ids) for ids, _ in encoded])
        example.cut(self.limit)
        return [example.too_long(Effect.CUTS) if example.length > self.limit else example]
