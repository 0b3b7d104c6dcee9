"""Turning OpenAI's, ShareGPT's and ms-swift's turns into the messages that templates expect."""

from __future__ import annotations

import json
from typing import Any

from gpuready.data.conversation import FLAGS, parse_arguments, weight_of
from gpuready.data.record import BadRow, Row, parse_json
from gpuready.data.unsupported import MEDIA_FIELDS, needs_media, require_supported
from gpuready.model.template import REASONING_FIELDS

_ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result"), "tool"),
    "human": "user",
    "developer": "system",
}
_CALL_ROLES = ("function_call", "tool_call")
_KEPT = ("name", "tool_call_id")
_USED = frozenset(("role", "from", "content", "value", "tool_calls", "function_call")).union(
    _KEPT, FLAGS, REASONING_FIELDS, MEDIA_FIELDS
)


def to_messages(turns: list[Any], ignored: set[str] | None = None) -> list[Any]:
    """What cannot be converted is passed through, for `validate` to describe.

    The names of the turns' keys that are not used are added to `ignored`.
    """
    messages: list[Any] = []
    for original in turns:
        if not isinstance(original, dict):
            messages.append(original)
            continue
        turn = {key.strip().lower(): value for key, value in original.items() if value is not None}
        if ignored is not None:
            ignored.update(turn.keys() - _USED)
        role = turn.get("role", turn.get("from"))
        role = role.strip().lower() if isinstance(role, str) else repr(role) if role else None
        message = _message(role, turn)
        if role == "tool_call" and messages and _can_take_calls(messages[-1], message):
            calls = [*messages[-1].get("tool_calls", ()), *message.get("tool_calls", ())]
            messages[-1] = {**message, **messages[-1], "tool_calls": calls}
        else:
            messages.append(message)
    return messages


def _can_take_calls(previous: Any, call: Row) -> bool:
    """ms-swift gives each call a turn, but they and the text before them are one answer."""
    return (
        isinstance(previous, dict)
        and previous["role"] == "assistant"
        and (weight_of(previous) == 0) == (weight_of(call) == 0)
    )


def _message(role: str | None, turn: Row) -> Row:
    require_supported({key: turn[key] for key in turn.keys() & MEDIA_FIELDS})
    content = turn.get("content", turn.get("value"))
    calls = _parse(turn.get("tool_calls") or turn.get("function_call"), "the tool calls")
    reasoning = next(filter(None, map(turn.get, REASONING_FIELDS)), None)
    role = _ROLES.get(role or "", role)
    if role in _CALL_ROLES and not calls:
        content, calls = None, _parse(content, "a function call")
    elif role == "tool" and not isinstance(content, str | None) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content, thought = _join_parts(content)
        reasoning = reasoning or thought
    message = {"role": "assistant" if role in _CALL_ROLES else role, "content": content}
    if calls:
        message["content"] = content or ""
        message["tool_calls"] = [_call(c) for c in (calls if isinstance(calls, list) else [calls])]
    message |= {key: turn[key] for key in _KEPT if key in turn}
    if reasoning:
        message["reasoning_content"] = reasoning
    return message | {key: turn[key] for key in FLAGS if key in turn}


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and all(map(_is_part, content))


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and bool(
        _media_kind(part) or part.get("type") == "text" or part.keys() == {"text"}
    )


def _media_kind(part: Row) -> str | None:
    return MEDIA_FIELDS.get(str(part.get("type")).removeprefix("input_"))


def _join_parts(parts: list[Row]) -> tuple[str, str]:
    """The text, and the reasoning."""
    said, thought = "", ""
    for part in parts:
        kind = str(part.get("type") or "text")
        if media := _media_kind(part):
            raise needs_media(media, f"a part of type {kind}")
        is_thought = kind.startswith(("thinking", "reasoning"))
        keys = ("text", "value", "content", *(REASONING_FIELDS if is_thought else ()))
        text = next((part[key] for key in keys if isinstance(part.get(key), str)), None)
        if text is None or not (is_thought or kind.endswith("text")):
            raise BadRow(f"a message has a part of type {kind!r:.30}; only text can be trained")
        said, thought = (said, thought + text) if is_thought else (said + text, thought)
    return said, thought


def _call(call: Any) -> Any:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return call
    arguments = parse_arguments(function.get("arguments") or function.get("parameters"))
    identity = {"id": call["id"]} if call.get("id") else {}
    return {
        **identity,
        "type": "function",
        "function": {"name": function.get("name"), "arguments": arguments},
    }


def _parse(value: Any, what: str) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise BadRow(f"{what}: {error}") from None
