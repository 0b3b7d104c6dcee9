"""What makes a `{"messages": ...}` row fit to train on, and when two rows are the same."""

from __future__ import annotations

import hashlib
from typing import Any

import msgspec

from gpuready.data.record import BadRow, Row

ROLES = ("system", "user", "assistant", "tool")
_KINDS = {
    type(None): "null",
    bool: "true or false",
    int: "a number",
    float: "a number",
    list: "a list",
    dict: "an object",
    str: "text",
}
_canonical = msgspec.json.Encoder(order="sorted").encode


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), f"a {type(value).__name__}")


def validate(row: Any) -> None:
    if not isinstance(row, dict):
        raise BadRow(f"the row is {kind_of(row)}, not an object")
    messages = row.get("messages")
    if not isinstance(messages, list) or not messages:
        found = "missing" if messages is None else "empty" if messages == [] else kind_of(messages)
        raise BadRow(f"`messages` is {found}")
    tools = row.get("tools")
    if tools is not None and not (
        isinstance(tools, list) and all(isinstance(t, dict) for t in tools)
    ):
        raise BadRow("`tools` is not a list of objects")
    for number, message in enumerate(messages, 1):
        if problem := _message_problem(message):
            raise BadRow(f"message {number} {problem}")
    if problem := _order_problem(messages):
        raise BadRow(problem, "data.role-order")


def _message_problem(message: Any) -> str | None:
    if not isinstance(message, dict):
        return f"is {kind_of(message)}, not an object"
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls")
    if role not in ROLES:
        return (
            "has no role"
            if role is None
            else f"has the role {role!r:.30}, not one of {', '.join(ROLES)}"
        )
    if calls:
        if role != "assistant" or not isinstance(calls, list) or not all(map(function_name, calls)):
            return "has tool calls that are not an assistant's list of named functions"
        if content is None:
            return None
    if not isinstance(content, str):
        return (
            "has no content"
            if content is None
            else f"has {kind_of(content)} as its content, not text"
        )
    if not calls and role in ("user", "assistant") and not content.strip():
        return f"({role}) is empty"
    return None


def function_name(call_or_tool: Any) -> str | None:
    function = (
        call_or_tool.get("function", call_or_tool) if isinstance(call_or_tool, dict) else None
    )
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


def _order_problem(messages: list[Row]) -> str | None:
    previous: Row = {"role": "system"}
    for number, message in enumerate(messages, 1):
        role, before = message["role"], previous["role"]
        if role == "system" and number > 1:
            return f"message {number} is a system message, which can only come first"
        if before == "system" and role not in ("system", "user"):
            return f"message {number} is from the {role}, before the user has spoken"
        if role == "tool" and before == "user":
            return f"message {number} is a tool's result, but no call came before it"
        calls = message.get("tool_calls") or previous.get("tool_calls")
        if role == before and role in ("user", "assistant") and not calls:
            return f"messages {number - 1} and {number} are both from the {role}"
        previous = message
    if previous["role"] != "assistant":
        return f"the last message is from the {previous['role']}, so there is no answer to learn"
    return None


def digest(data: bytes, seed: int = 0) -> int:
    """64 bits: among ten million rows, a chance of three in a million that two collide."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8, key=b"%d" % seed).digest(), "little")


def row_digest(row: Row) -> int:
    return digest(_canonical((row["messages"], row.get("tools") or None)))


def prompt_digest(row: Row, seed: int = 0) -> int:
    """Of the first user message, whatever its case and spacing."""
    first = next(message for message in row["messages"] if message["role"] == "user")
    return digest(" ".join(first["content"].casefold().split()).encode(), seed)


def is_synthetic(row: Row) -> bool:
    marks = (row.get("provenance"), row.get("source"))
    return str(row.get("synthetic")).lower() in ("true", "yes", "1") or "synthetic" in (
        str(m).lower() for m in marks
    )


def category_of(row: Row) -> str:
    """Empty if it has none. `Math` and `math` are one category."""
    return str(row.get("category") or "").strip().lower()
