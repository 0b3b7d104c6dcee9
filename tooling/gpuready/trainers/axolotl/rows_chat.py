"""axolotl's `type: chat_template`."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any, Literal

from gpuready.data.record import Row
from gpuready.data.rows import fields
from gpuready.data.rows.faults import Effect, Fault
from gpuready.data.rows.format import TRAINED, Content, Encoding, Tokens
from gpuready.model.template import Marked
from gpuready.plan.run_plan import Setting
from gpuready.trainers.axolotl.rows_base import AxolotlFormat, Entry

if TYPE_CHECKING:
    from gpuready.data.rows.tokenizer import Encoded

_ROLES = {"human": "user", "gpt": "assistant"}
_MARKER = "\ue000"
_END_WITHIN = 3  # tokens after a turn's text, in which its end token is looked for
_THINKING = re.compile(
    r"<think>(.*?)</think>|<reasoning>(.*?)</reasoning>"
    r"|<\|begin_of_thought\|>(.*?)<\|end_of_thought\|>",
    re.DOTALL,
)
_SOLUTION = re.compile(r"<\|begin_of_solution\|>(.*?)<\|end_of_solution\|>", re.DOTALL)
_When = Literal["all", "turn", "last", "none"]


def message_fields(entry: Entry) -> dict[str, Setting[str]]:
    """The data's name for each part of a message."""
    names: dict[str, str] = entry.get("message_property_mappings", dict[str, str], {}).value
    mapped = {}
    for name in ("role", "content", *names):
        older = entry.name(f"message_field_{name}", "")
        mapped[name] = (
            older if older.value else entry.name(f"message_property_mappings.{name}", name)
        )
    return mapped


def role_names(entry: Entry, default: dict[str, str]) -> dict[str, str]:
    roles: dict[str, list[str]] = entry.get("roles", dict[str, list[str]], {}).value
    return {name: role for role, names in roles.items() for name in names} or default


class Chat(AxolotlFormat):
    is_chat = True

    def __init__(self, entry: Entry):
        super().__init__(entry)
        self._messages = entry.name("field_messages", "messages")
        self._fields, self._roles = message_fields(entry), role_names(entry, _ROLES)
        wanted = entry.get("roles_to_train", list[str], ["assistant"]).value
        self._trained = [self._roles.get(role, role) for role in wanted]
        self._on_eos = entry.get("train_on_eos", _When, "turn").value
        self._on_eot = entry.get("train_on_eot", _When, self._on_eos).value
        self._flag = entry.name("message_field_training", "").value
        self._detail = entry.name("message_field_training_detail", "").value
        self._thinking = entry.name("template_thinking_key", "reasoning_content").value
        self._splits_thinking = entry.get("split_thinking", bool, False).value
        self._drops_system = entry.get("drop_system_message", bool, False).value
        self._eot = entry.file.get("eot_tokens", list[str], None)
        self._options: dict[str, Any] = entry.file.get("chat_template_kwargs", dict, {}).value

    def load_template(self) -> str:
        name, tokenizer = self.load_chat_template(), self.tokenizer
        tokens: list[str] = [tokenizer.eos] if self._eot.value is None else self._eot.value
        if tokens != [tokenizer.eos]:
            tokens = [token for token in tokens if token in self.template.source]
            for token, (ids, _) in zip(tokens, tokenizer.encode(tokens), strict=True):
                if len(ids) != 1:
                    reason = f"{token} in eot_tokens is {len(ids)} tokens, and must be one"
                    raise Fault("config.bad-value", reason, "add it to tokens", self._eot.where)
        self._eot_ids = frozenset(n for n in map(tokenizer.id_of, tokens) if n is not None)
        return name

    def read(self, row: Row) -> Content:
        what = self._messages.value
        messages = fields.as_messages(
            fields.decoded(fields.column(row, self._messages), what), what
        )
        turns = [self._turn(message) for message in messages]
        fields.part(_present(messages[0]), self._fields["role"])
        if not any("content" in turn or "tool_calls" in turn for turn in turns):
            fields.part(_present(messages[0]), self._fields["content"])
        if turns[0]["role"] != "system" and "system" in row:
            turns.insert(0, {"role": "system", "content": row["system"]})
        if self._drops_system and turns[0]["role"] == "system":
            del turns[0]
        tools = fields.decoded(row.get("tools"), "tools")
        if not isinstance(tools, list | None):
            raise fields.wrong_kind("tools", tools, "a list")
        tools = [_with_decoded(_present(tool), "parameters") for tool in tools or ()]
        return Content(turns[:-1], turns[-1:], tools or None)

    def _turn(self, message: Row) -> Row:
        message = _present(message)
        taken = {name.value for name in self._fields.values()}
        turn = {key: value for key, value in message.items() if key not in taken}
        turn |= {key: message[n.value] for key, n in self._fields.items() if n.value in message}
        if isinstance(role := turn.get("role"), str):
            turn["role"] = self._roles.get(role, role)
        if self._flag in message:
            turn["training"] = message[self._flag]
        if self._detail in message:
            self.approximate = "a turn that is trained in part is counted whole"
            turn.setdefault("training", bool(message[self._detail]))
        fields.require_text_only([turn])
        for key in ("content", self._thinking):
            if isinstance(turn.get(key), list):
                parts = [part for part in turn[key] if isinstance(part, dict)]
                if any("train" in part or "weight" in part for part in parts):
                    self.approximate = "a turn that is trained in part is counted whole"
                texts = (p.get("text") or p.get("content") or p.get("value") or "" for p in parts)
                turn[key] = "".join(map(str, texts))
        if isinstance(turn.get("tool_calls"), list):
            turn["tool_calls"] = [_with_decoded(call, "arguments") for call in turn["tool_calls"]]
        if self._splits_thinking and turn.get("role") == "assistant":
            content = fields.as_text(turn.get("content"), "an answer")
            if thought := _THINKING.search(content):
                solution = _SOLUTION.search(rest := content[thought.end() :].lstrip())
                turn[self._thinking] = thought[thought.lastindex or 0].strip()
                turn["content"] = solution[1].strip() if solution else rest
        return turn

    def encode(self, content: Content) -> Encoding:
        turns, tools = content.prompt + content.answer, content.extra
        text = self._render(turns, tools)
        wanted = {n: self._is_trained(turn) for n, turn in enumerate(turns)}
        if "all" not in (self._on_eos, self._on_eot):
            wanted = {n: True for n, is_trained in wanted.items() if is_trained}
        spans = {n: self._span(text, turns, n, tools) for n in wanted}
        shown = {n: span for n, span in spans.items() if span[0] < span[1]}
        (encoded,) = yield [Marked(text, list(shown.values()))]
        tokens = self._label(encoded, [wanted[n] for n in shown])
        if not tokens.trained:
            return self.fit(tokens, self._why_untrained(turns, [n for n in wanted if wanted[n]]))
        return self.fit(tokens, *self._ending(tokens, encoded.ranges[-1][1]))

    def _render(self, turns: list[Row], tools: list[Row] | None) -> str:
        return self.template.apply(turns, tools, options=self._options).text

    def _is_trained(self, turn: Row) -> bool:
        return bool(turn.get("training", self.on_inputs or turn.get("role") in self._trained))

    def _span(self, text: str, turns: list[Row], index: int, tools: Any) -> tuple[int, int]:
        """A turn's text is whatever changes when the turn is replaced."""
        blank = {"role": turns[index].get("role"), "content": _MARKER}
        other = self._render([*turns[:index], blank, *turns[index + 1 :]], tools)
        before, marked, _ = other.partition(_MARKER)
        after = other.rpartition(_MARKER)[2]
        start = len(before if marked and text.startswith(before) else _shared(text, other))
        if marked and text.endswith(after, start):
            return start, len(text) - len(after)
        return start, len(text) - len(_shared(text[start:][::-1], other[start:][::-1]))

    def _label(self, encoded: Encoded, trained: list[bool]) -> Tokens:
        tokens = Tokens.of(encoded.ids)
        for (start, end), is_trained in zip(encoded.ranges, trained, strict=True):
            if is_trained:
                tokens.mark(slice(start, end), TRAINED)
        for ends, when in ((self._eot_ids, self._on_eot), ({self.tokenizer.eos_id}, self._on_eos)):
            found = [
                (place, is_trained)
                for (_, end), is_trained in zip(encoded.ranges, trained, strict=True)
                for place in [n for n in _after(tokens, end) if tokens.ids[n] in ends][:1]
            ]
            for place, is_trained in found[-1:] if when == "last" else found:
                if when in ("all", "last") or (when == "turn" and is_trained):
                    tokens.marks[place] = TRAINED
        return tokens

    def _ending(self, tokens: Tokens, end: int) -> list[Fault]:
        tokenizer, by_choice = self.tokenizer, self._on_eot == "none"
        if self.stands_in or by_choice or tokens.has_trained(tokenizer.stop_ids | self._eot_ids):
            return []
        ids = (tokens.ids[n] for n in _after(tokens, end))
        closing = next((tokenizer.decode([n]) for n in ids if n in tokenizer.added_ids), None)
        if closing:
            reason = (
                f"answers end in {closing}, which is not trained, as eos_token is {tokenizer.eos}"
            )
            fix = f'set eot_tokens: ["{closing}"]'
            return [Fault("data.no-eos", reason, fix, self._eot.where, Effect.NONE)]
        reason = f"no answer ends in {tokenizer.eos}, so the model never learns to stop"
        fix = "use a chat_template that ends each answer with it, or set special_tokens.eos_token"
        return [Fault("data.no-eos", reason, fix, effect=Effect.SPOILS)]

    def _why_untrained(self, turns: list[Row], wanted: list[int]) -> Fault:
        if any(turns[n].get("content") or turns[n].get("tool_calls") for n in wanted):
            fix = "use a chat_template that shows them"
            return self.untrained(
                "the chat template leaves out the answers", fix, "data.template-error"
            )
        if wanted:
            return self.untrained("the answer is empty", "correct those rows")
        roles = fields.listed(dict.fromkeys(str(turn.get("role")) for turn in turns))
        reason = f"no turn is trained: its roles are {roles}, and {fields.listed(self._trained)} is"
        fix = f"add the answers, or map their role in {self.entry.key}.roles"
        return self.untrained(f"{reason} the one to train", fix, "data.role-order")


def _shared(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])


def _after(tokens: Tokens, end: int) -> range:
    return range(end, min(end + _END_WITHIN + 1, len(tokens.ids)))


def _present(value: Any) -> Any:
    """Without the nulls that Arrow puts in for the fields of other rows."""
    if isinstance(value, dict):
        return {key: _present(inner) for key, inner in value.items() if inner is not None}
    return [_present(inner) for inner in value] if isinstance(value, list) else value


def _with_decoded(item: Any, key: str) -> Any:
    function = item.get("function") if isinstance(item, dict) else None
    if not isinstance(function, dict) or key not in function:
        return item
    return item | {"function": function | {key: fields.decoded(function[key], f"a tool's {key}")}}
