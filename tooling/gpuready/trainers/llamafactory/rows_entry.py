"""An entry of dataset_info.json, and a row turned into turns by its `formatting`."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from gpuready.data.record import Row
from gpuready.data.rows import fields
from gpuready.data.rows.faults import Effect, Fault
from gpuready.findings import Place
from gpuready.plan.run_plan import Setting

FORMATTINGS = ("alpaca", "sharegpt", "openai")
_COLUMNS = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "messages": "conversations",
}
_TAGS = {
    "role_tag": "from", "content_tag": "value", "user_tag": "human", "assistant_tag": "gpt",
    "observation_tag": "observation", "function_tag": "function_call", "system_tag": "system",
}  # fmt: skip
_TURNS = (("user", "observation"), ("assistant", "function"))  # in even places, and in odd ones

Turn = tuple[str, Any]  # a role and its text


class Conversation(NamedTuple):
    prompt: list[Turn]
    answers: list[Turn]  # one, or the chosen and the rejected
    system: Any
    tools: Any
    label: bool | None = None  # for KTO


class Entry:
    def __init__(self, name: str, values: dict[str, Any], where: tuple[Place, ...]):
        self.name, self.values, self.where = name, values, where
        self.formatting, self.is_ranked = (
            values.get("formatting", "alpaca"),
            values.get("ranking") is True,
        )
        # Once a map is given, whatever it leaves out has no default.
        self.columns: dict[str, Any] = values.get("columns", _COLUMNS)
        self._tags: dict[str, Any] = values.get("tags", _TAGS)

    def setting(self, key: str, value: Any) -> Setting[Any]:
        return Setting(value, f"{self.name}.{key}", self.where)

    def convert(self, row: Row) -> Conversation:
        found = self._alpaca(row) if self.formatting == "alpaca" else self._messages(row)
        label = self._column(row, "kto_tag")
        return found._replace(label=label if isinstance(label, bool) else None)

    def skip(self, code: str, reason: str, fix: str) -> Fault:
        return Fault(code, reason, fix, effect=Effect.DROPS)

    def _column(self, row: Row, name: str, *, needed: bool = False) -> Any:
        if not isinstance(column := self.columns.get(name), str) or not column:
            if needed:
                reason = f"the entry {self.name} names no {name} column"
                fix = f"set {self.name}.columns.{name} to one of: {fields.listed(row)}"
                raise Fault("data.bad-field", reason, fix, self.where)
            return None
        otherwise = ""
        if self.formatting == "alpaca" and {"messages", "conversations"} & row.keys():
            otherwise = f"set {self.name}.formatting to sharegpt"
        elif name == "query" and column not in row:
            reason = f"the data has no column {column}, only {fields.listed(row)}"
            fix = f"give {self.name} `columns` that name only those it has: prompt and response"
            raise Fault("data.bad-field", reason, fix, self.where)
        return fields.column(row, self.setting(f"columns.{name}", column), otherwise)

    def _alpaca(self, row: Row) -> Conversation:
        turns: list[Turn] = []
        history = self._column(row, "history")
        for pair in history if isinstance(history, list) else ():
            if not isinstance(pair, list) or len(pair) != 2:
                raise fields.wrong_kind("an item of history", pair, "a prompt with its answer")
            turns += zip(("user", "assistant"), pair, strict=True)
        asked = {name: self._column(row, name) for name in ("prompt", "query")}
        parts = [fields.as_text(text, self.columns[name]) for name, text in asked.items() if text]
        names = ("chosen", "rejected") if self.is_ranked else ("response",)
        answers = [self._column(row, name, needed=self.is_ranked) for name in names]
        return Conversation(
            [*turns, ("user", "\n".join(parts))],
            [("assistant", answer) for answer in answers if isinstance(answer, str)],
            self._column(row, "system"),
            self._column(row, "tools"),
        )

    def _messages(self, row: Row) -> Conversation:
        value = self._column(row, "messages", needed=True)
        messages = fields.as_messages(value, self.columns["messages"], may_be_empty=True)
        turns = [self._turn(message) for message in messages]
        system = (
            turns.pop(0)[1] if turns and turns[0][0] == "system" else self._optional(row, "system")
        )
        tools = self._optional(row, "tools")
        if self.formatting == "openai":
            turns = _with_results_joined(turns)
            tools = (
                json.dumps(tools, ensure_ascii=False) if isinstance(tools, dict | list) else tools
            )
        for number, (role, _) in enumerate(turns):
            if role not in _TURNS[number % 2]:
                raise self._out_of_turn(role, number)
        if len(turns) % 2 != self.is_ranked or not turns:
            last = "user" if self.is_ranked else "assistant"
            reason = f"it does not end with the {last}'s turn"
            raise self.skip("data.role-order", reason, f"end each row with the {last}")
        if not self.is_ranked:
            return Conversation(turns[:-1], turns[-1:], system, tools)
        pair = [self._column(row, name, needed=True) for name in ("chosen", "rejected")]
        return Conversation(
            turns, [self._turn(m) for m in pair if isinstance(m, dict)], system, tools
        )

    def _optional(self, row: Row, name: str) -> Any:
        lenient = self.formatting == "openai"
        return row.get(str(self.columns.get(name))) if lenient else self._column(row, name)

    def _turn(self, message: Row) -> Turn:
        """A role that has no tag is kept in quotes."""
        role_tag, content_tag = (
            self.setting(f"tags.{name}", str(self._tags.get(name)))
            for name in ("role_tag", "content_tag")
        )
        others = (
            ""
            if "tags" in self.values
            else "add tags for all of role, content, user, assistant and system"
        )
        tag = fields.part(message, role_tag, others)
        roles = ("user", "assistant", "observation", "function", "system")
        role = next((r for r in roles if tag and self._tags.get(f"{r}_tag") == tag), f'"{tag}"')
        calls = message.get("tool_calls")
        if self.formatting == "openai" and role in _TURNS[1] and calls:
            functions = [
                fields.part(c, "function") for c in fields.as_messages(calls, "tool_calls")
            ]
            return "function", json.dumps(functions, ensure_ascii=False)
        return role, fields.part(message, content_tag)

    def _out_of_turn(self, role: str, number: int) -> Fault:
        if role.startswith('"'):
            fix = f"name that role in {self.name}.tags, such as in user_tag or system_tag"
            effect = Effect.STOPS if self.formatting == "openai" else Effect.DROPS
            return Fault("data.bad-field", f"no tag names the role {role}", fix, self.where, effect)
        reason = f"turn {number + 1} is the {role}'s, and must be the {_TURNS[number % 2][0]}'s"
        return self.skip("data.role-order", reason, "alternate user and assistant")


def _with_results_joined(turns: list[Turn]) -> list[Turn]:
    joined: list[Turn] = []
    for role, text in turns:
        if role == "observation" and joined and joined[-1][0] == role:
            text = f"{joined.pop()[1]}\n</tool_response>\n<tool_response>\n{text}"
        joined.append((role, text))
    return joined[:-1] if joined and joined[-1][0] == "observation" else joined
