"""The shapes of TRL's rows, which it tells apart by the names of the first row's columns."""

from __future__ import annotations

from typing import Any

from gpuready.data.record import Row
from gpuready.data.rows import fields
from gpuready.data.rows.common import completion, conversation, document
from gpuready.data.rows.faults import Fault
from gpuready.data.rows.format import Content
from gpuready.plan.run_plan import Setting

_ONLY = "keep only the columns that are meant, with datasets[].columns"


def text(column: Setting[str], row: Row) -> Content:
    otherwise = "rename the columns to messages, or to prompt and completion"
    return document(fields.as_text(fields.column(row, column, otherwise), column.value))


def chat(column: str, row: Row, *, needs_answer: bool) -> Content:
    turns = _value(row, column, is_chat=True)
    if column == "conversations":
        names = {"from": "role", "value": "content"}
        turns = [{names.get(key, key): value for key, value in turn.items()} for turn in turns]
    fields.part(turns[0], "role")
    if needs_answer and all(turn.get("role") in ("system", "user") for turn in turns):
        reason = "with assistant_only_loss, it has no assistant's turn to train"
        raise Fault("data.role-order", reason, "give each row a turn whose role is assistant")
    return conversation(turns, **_options(row))


def answered(row: Row, *, is_chat: bool) -> Content:
    prompt, answer = _value(row, "prompt", is_chat), _value(row, "completion", is_chat, _ONLY)
    return completion(prompt, answer, **_options(row))


def labelled(row: Row, *, is_chat: bool) -> Content:
    found = answered(row, is_chat=is_chat)
    return found._replace(extra=found.extra | {"label": fields.column(row, "label")})


def pair(row: Row, *, is_chat: bool) -> Content:
    answers = [_value(row, name, is_chat) for name in ("chosen", "rejected")]
    # Releases differ on a prompt of text beside conversations, so it is left to the rehearsal.
    has_prompt = "prompt" in row and not (is_chat and isinstance(row["prompt"], str))
    prompt = _value(row, "prompt", is_chat) if has_prompt else None
    return completion(prompt, *answers, **_options(row))


def prompt(row: Row, *, is_chat: bool) -> Content:
    """The other columns are for the reward functions."""
    return completion(_value(row, "prompt", is_chat), [] if is_chat else "", columns=row)


def _value(row: Row, name: str, is_chat: bool, otherwise: str = "") -> Any:
    value = fields.column(row, name, otherwise)
    try:
        return fields.as_messages(value, name) if is_chat else fields.as_text(value, name)
    except Fault as fault:
        if isinstance(value, str | list) and value:
            fault.fix = f"make every column text or every one messages, or {_ONLY}"
        raise


def _options(row: Row) -> Row:
    switches = row.get("chat_template_kwargs")
    return {
        "tools": fields.decoded(row.get("tools"), "tools") or None,
        "chat_template_kwargs": switches if isinstance(switches, dict) else None,
    }
