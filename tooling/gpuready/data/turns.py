"""Turning OpenAI's and ShareGPT's turns into the messages that chat templates expect."""

from __future__ import annotations

from typing import Any

from gpuready.data.record import BadRow, Row, parse_json

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "developer": "system",
    "function": "tool",
    "observation": "tool",
    "function_response": "tool",
}
_KEPT = ("name", "tool_call_id", "reasoning_content", "weight")


def to_messages(turns: list[Any]) -> list[Any]:
    """What cannot be converted is passed through, for `validate` to describe."""
    return [_message(turn) if isinstance(turn, dict) else turn for turn in turns]


def _message(original: Row) -> Row:
    turn = {key.strip().lower(): value for key, value in original.items() if value is not None}
    role = turn.get("role", turn.get("from"))
    role = role.strip().lower() if isinstance(role, str) else repr(role) if role else None
    content = _join_parts(turn.get("content", turn.get("value")))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if role == "function_call":
        role, content, calls = "assistant", None, _parse(content, "a function call")
    message = {"role": _ROLES.get(role or "", role), "content": content}
    if calls:
        message["content"] = content or ""
        message["tool_calls"] = [_call(c) for c in (calls if isinstance(calls, list) else [calls])]
    return message | {key: turn[key] for key in _KEPT if key in turn}


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return content
    for part in content:
        if not isinstance(part.get("text"), str):
            raise BadRow(
                f"a message has a part of type {part.get('type')!r:.30}; only text can be trained"
            )
    return "".join(part["text"] for part in content)


def _call(call: Any) -> Any:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return call
    # Templates serialise the arguments themselves, and would quote OpenAI's string a second time.
    arguments = _parse(function.get("arguments") or {}, "a tool call's arguments")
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
