"""An entry of dataset_info.json, and the shape that its `formatting` gives a row."""

from __future__ import annotations

from typing import Any

from gpuready.data.record import Row
from gpuready.data.rows import fields
from gpuready.data.rows.common import completion, document, turn
from gpuready.data.rows.faults import Effect, Fault
from gpuready.data.rows.format import Content, to_json
from gpuready.findings import Place
from gpuready.plan.run_plan import Setting

FORMATTINGS = ("alpaca", "sharegpt", "openai")
_COLUMNS = {
    "prompt": "instruction", "query": "input", "response": "output", "messages": "conversations",
}  # fmt: skip
_TAGS = {
    "role_tag": "from", "content_tag": "value", "user_tag": "human", "assistant_tag": "gpt",
    "observation_tag": "observation", "function_tag": "function_call", "system_tag": "system",
}  # fmt: skip
# The place that each tag's turn takes in a conversation, which must alternate.
_ROLES = {
    "user_tag": "user", "observation_tag": "user", "assistant_tag": "assistant",
    "function_tag": "assistant", "system_tag": "system",
}  # fmt: skip
_PAIR = ("chosen", "rejected")


class Entry:
    def __init__(self, name: str, values: dict[str, Any], where: tuple[Place, ...]):
        self.name, self.values, self.where = name, values, where
        self.formatting = values.get("formatting", "alpaca")
        self.is_ranked = values.get("ranking") is True
        # Once a map is given, whatever it leaves out has no default.
        self.columns: dict[str, Any] = values.get("columns", _COLUMNS)
        tags: dict[str, Any] = values.get("tags", _TAGS)
        self._roles = {str(tags[tag]): role for tag, role in _ROLES.items() if tags.get(tag)}
        self._role, self._content = (
            self.setting(f"tags.{tag}", str(tags.get(tag))) for tag in ("role_tag", "content_tag")
        )

    def setting(self, key: str, value: Any) -> Setting[Any]:
        return Setting(value, f"{self.name}.{key}", self.where)

    def chat(self, row: Row) -> Content:
        prompt, answers = self._alpaca(row) if self.formatting == "alpaca" else self._messages(row)
        if len(answers) != 1 + self.is_ranked:
            raise self._without_answer()
        for message in (*prompt, *answers):
            fields.as_text(message["content"], f"the {message['role']}'s turn")
        system, tools = (
            row.get(str(self.columns.get(n)))
            if self.formatting == "openai"
            else self._column(row, n)
            for n in ("system", "tools")
        )
        own = prompt.pop(0)["content"] if prompt[0]["role"] == "system" else system
        opening = [turn("system", f"{own or ''}{tools or ''}")] if own or tools else []
        label = self._column(row, "kto_tag")
        return completion(opening + prompt, *([answer] for answer in answers), label=label)

    def labelled(self, row: Row) -> Content:
        """For KTO."""
        if (found := self.chat(row)).extra["label"] is None:
            fix = f"name a column of true and false as {self.name}.columns.kto_tag"
            raise _dropped("it has no label of true or false", fix)
        return found

    def text(self, row: Row) -> Content:
        prompt, _ = self._alpaca(row) if self.formatting == "alpaca" else self._messages(row)
        return document("\n".join(str(message["content"]) for message in prompt))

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

    def _alpaca(self, row: Row) -> tuple[list[Row], list[Row]]:
        turns: list[Row] = []
        for pair in history if isinstance(history := self._column(row, "history"), list) else ():
            if not isinstance(pair, list) or len(pair) != 2:
                raise fields.wrong_kind("an item of history", pair, "a prompt with its answer")
            turns += map(turn, ("user", "assistant"), pair)
        asked = {name: self._column(row, name) for name in ("prompt", "query")}
        parts = [fields.as_text(text, self.columns[name]) for name, text in asked.items() if text]
        names = _PAIR if self.is_ranked else ("response",)
        texts = [self._column(row, name, needed=self.is_ranked) for name in names]
        answers = [turn("assistant", text) for text in texts if isinstance(text, str)]
        return [*turns, turn("user", "\n".join(parts))], answers

    def _messages(self, row: Row) -> tuple[list[Row], list[Row]]:
        value = self._column(row, "messages", needed=True)
        given = fields.as_messages(value, self.columns["messages"], may_be_empty=True)
        turns = list(map(self._turn, given))
        roles = [message["role"] for message in turns]
        roles = roles[1:] if roles[:1] == ["system"] else roles
        # With openai, the results of several tools in a row are joined.
        for number, role in enumerate(roles if self.formatting != "openai" else ()):
            if role != (wanted := ("user", "assistant")[number % 2]):
                reason = f"turn {number + 1} is the {role}'s, and must be the {wanted}'s"
                raise _dropped(reason, "alternate user and assistant", "data.role-order")
        last = "user" if self.is_ranked else "assistant"
        if "user" not in roles or (roles[-1] != last and self.formatting != "openai"):
            reason = f"it does not end with the {last}'s turn"
            raise _dropped(reason, f"end each row with the {last}", "data.role-order")
        if not self.is_ranked:
            return turns[:-1] or turns, turns[-1:]
        pair = [self._column(row, name, needed=True) for name in _PAIR]
        return turns, [self._turn(answer) for answer in pair if isinstance(answer, dict)]

    def _turn(self, message: Row) -> Row:
        every = "add tags for all of role, content, user, assistant and system"
        tag = fields.part(message, self._role, "" if "tags" in self.values else every)
        if str(tag) not in self._roles:
            fix = f"name that role in {self.name}.tags, such as in user_tag or system_tag"
            effect = Effect.STOPS if self.formatting == "openai" else Effect.DROPS
            raise Fault("data.bad-field", f'no tag names the role "{tag}"', fix, self.where, effect)
        calls = self.formatting == "openai" and message.get("tool_calls")
        text = to_json(calls).decode() if calls else fields.part(message, self._content)
        return turn(self._roles[str(tag)], text)

    def _without_answer(self) -> Fault:
        if self.is_ranked:
            kind = "text" if self.formatting == "alpaca" else "one message"
            return _dropped(f"chosen and rejected are not each {kind}", "make them so")
        if column := self.columns.get("response"):
            return _dropped(f"{column} is not text", "correct those rows")
        fix = f"set {self.name}.columns.response; with `columns`, none has a default"
        return Fault("data.bad-field", "no column is the response", fix, self.where, Effect.DROPS)


def _dropped(reason: str, fix: str, code: str = "data.bad-field") -> Fault:
    return Fault(code, reason, fix, effect=Effect.DROPS)
