"""The shape of a row for each of axolotl's dataset types."""

from __future__ import annotations

import itertools
import re
from typing import Any

from gpuready.data.record import Row
from gpuready.data.rows import fields
from gpuready.data.rows.common import SHAREGPT_ROLES, completion, conversation, document, turn
from gpuready.data.rows.faults import Effect, Fault
from gpuready.data.rows.format import Content
from gpuready.plan.run_plan import Setting
from gpuready.trainers.config_file import ConfigFile

# The NAME of `chatml.NAME` and `llama3.NAME`, and the columns that may hold their prompt.
TAGGED = ("default", "argilla", "icr", "intel", "prompt_pairs", "ultra")
_ASKED = ("prompt", "input", "question", "instruction")
_PREAMBLE = (
    "Here axolotl puts its own two sentences about the task, which take about as many tokens as"
    " this one does."
)


class Entry:
    """One item of `datasets`, `test_datasets` or `pretraining_dataset`."""

    def __init__(self, file: ConfigFile, key: str):
        self.file, self.key, self.type = file, key, file[f"{key}.type"]
        self._answers = ("completion",) if file["rl"] == "kto" else ("chosen", "rejected")
        self._names: dict[str, Setting[str]] = {}
        roles: dict[str, list[str]] = self.get("roles", dict[str, list[str]], {}).value
        self._roles = {n: role for role, names in roles.items() for n in names} or SHAREGPT_ROLES
        wanted = self.get("roles_to_train", list[str], ["assistant"]).value
        self._trained = [self._roles.get(role, role) for role in wanted]
        self._drops_system = self.get("drop_system_message", bool, False).value
        self._options = file.get("chat_template_kwargs", dict, None).value
        self._role, self._content = (
            self.name(f"message_field_{name}", name)
            if file[f"{key}.message_field_{name}"]
            else self.name(f"message_property_mappings.{name}", name)
            for name in ("role", "content")
        )
        self._flags = {"training", "training_detail"} | {
            self.name(f"message_field_{name}", "").value for name in ("training", "training_detail")
        }
        self.trains_prompt = file.flag("train_on_inputs").value or self._trained != ["assistant"]

    def get(self, name: str, kind: Any, default: Any) -> Setting[Any]:
        return self.file.get(f"{self.key}.{name}", kind, default)

    def name(self, name: str, default: str) -> Setting[str]:
        if name not in self._names:  # each row asks again
            self._names[name] = self.get(name, str, default)
        return self._names[name]

    def chat(self, row: Row) -> Content:
        column = self.name("field_messages", "messages")
        value = fields.decoded(fields.column(row, column), column.value)
        turns = list(map(self._turn, given := fields.as_messages(value, column.value)))
        fields.part(given[0], self._role)
        if not any("content" in message or "tool_calls" in message for message in turns):
            fields.part(given[0], self._content)
        roles = [message.get("role") for message in turns]
        is_flagged = any(self._flags & message.keys() for message in given)
        if not (self.trains_prompt or is_flagged or "assistant" in roles):
            reason = f"no turn is the assistant's: its roles are {fields.listed(roles)}"
            fix = f"add the answers, or map their role in {self.key}.roles"
            raise Fault("data.role-order", reason, fix, effect=Effect.SPOILS)
        if self._drops_system:
            turns = turns[1:] if roles[0] == "system" else turns
        elif roles[0] != "system" and row.get("system") is not None:
            turns.insert(0, turn("system", row["system"]))
        tools = fields.decoded(row.get("tools"), "tools") or None
        return conversation(turns, tools=tools, chat_template_kwargs=self._options)

    def _turn(self, message: Row) -> Row:
        names = {self._role.value: "role", self._content.value: "content"}
        found = {key: value for key, value in message.items() if key not in names}
        found |= {names[key]: value for key, value in message.items() if key in names}
        return found | {"role": self._roles.get(str(found.get("role")), found.get("role"))}

    def alpaca(self, row: Row) -> Content:
        otherwise = f"name them in {self.key}.type: {{field_instruction: A, field_output: B}}"
        if {"messages", "conversations"} & row.keys():
            otherwise = f"set {self.key}.type to chat_template"
        asked, answer = (fields.column(row, n, otherwise) for n in ("instruction", "output"))
        given = f"### Input:\n{row['input']}\n\n" if row.get("input") else ""
        prompt = f"{_PREAMBLE}\n\n### Instruction:\n{asked}\n\n{given}### Response:\n"
        return self._answered(prompt, answer, "output")

    def instruction(self, row: Row) -> Content:
        """A `type` that is a map of fields and formats."""
        names = ("system", "instruction", "input", "output")
        system, asked, given, answer = (self.name(f"type.field_{n}", n) for n in names)
        values = {"instruction": fields.column(row, asked), "input": row.get(given.value)}
        layout = self.name("type.no_input_format", "{instruction} ")
        layout = self.name("type.format", "{instruction} {input} ") if values["input"] else layout
        opening = row.get(system.value) or self.name("type.system_prompt", "").value
        try:
            text = row.get(answer.value) if self.trains_prompt else fields.column(row, answer)
        except Fault as fault:
            fault.effect = Effect.SPOILS  # axolotl takes it as empty
            raise
        return self._answered(f"{opening}{_filled(layout, values)}", text, answer.value)

    def _answered(self, prompt: str, answer: Any, column: str) -> Content:
        if not (answer or self.trains_prompt):
            raise Fault("data.bad-field", f"{column} is empty", "fill it in", effect=Effect.SPOILS)
        return completion(prompt, fields.as_text(answer or "", column))

    def text(self, row: Row) -> Content:
        column = self.name("field" if self.type == "completion" else "text_column", "text")
        return document(fields.as_text(fields.column(row, column) or "", column.value))

    def segments(self, row: Row) -> Content:
        given = fields.as_messages(fields.column(row, "segments"), "segments")
        texts = [fields.as_text(fields.part(one, "text"), "a segment's text") for one in given]
        start = len([*itertools.takewhile(lambda one: not fields.part(one, "label"), given)])
        return completion("".join(texts[:start]), "".join(texts[start:]))

    def plain_pair(self, row: Row) -> Content:
        otherwise = f"set {self.key}.type, such as to chat_template.default"
        names = ("prompt", *self._answers)
        texts = (fields.as_text(fields.column(row, name, otherwise), name) for name in names)
        return completion(*texts, label=row.get("label"))

    def tagged_pair(self, row: Row) -> Content:
        """Which of the usual columns each such type reads is left to the rehearsal."""
        spellings = [_ASKED, *((name, f"{name}_response") for name in self._answers)]
        names = (next((name for name in each if name in row), each[0]) for each in spellings)
        values = (fields.column(row, name, f"choose another {self.key}.type") for name in names)
        texts = (str(v[-1] if v and isinstance(v, list) else v) for v in values)
        return completion(*texts, label=row.get("label"))

    def formatted_pair(self, row: Row) -> Content:
        """A `type` that is a map of fields and formats."""
        names = ("prompt", *self._answers)
        values = {n: fields.column(row, self.name(f"type.field_{n}", n)) for n in names}
        values["system"] = row.get(self.name("type.field_system", "system").value) or ""
        layouts = (self.name(f"type.{n}_format", f"{{{n}}}") for n in names)
        return completion(*(_filled(layout, values) for layout in layouts))

    def chat_pair(self, row: Row) -> Content:
        sides = [self._turns(row, self.name(f"field_{n}", n), "assistant") for n in self._answers]
        if self.type == "bradley_terry.chat_template":
            prompt = [turn("user", fields.column(row, "input"))]
        elif "argilla" in self.type:
            prompt = sides[0][:-1]
        else:
            otherwise = f"set {self.key}.type to chat_template.argilla_chat if chosen includes it"
            prompt = self._turns(row, self.name("field_messages", "messages"), "user", otherwise)
        return completion(prompt, *(side[-1:] for side in sides))

    def _turns(self, row: Row, name: Setting[str], role: str, otherwise: str = "") -> list[Row]:
        value = fields.column(row, name, otherwise)
        value = turn(role, value) if isinstance(value, str) else value
        messages = fields.as_messages([value] if isinstance(value, dict) else value, name.value)
        return list(map(self._turn, messages))


def _filled(layout: Setting[str], values: Row) -> str:
    return re.sub(r"\{(\w+)\}", lambda name: str(values.get(name[1], name[0])), layout.value)
