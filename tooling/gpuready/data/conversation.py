"""What makes a row of `messages` or `text` fit to train on, and when two rows are the same."""

from __future__ import annotations

import hashlib
from typing import Any

import msgspec

from gpuready.data.record import BadRow, Row, parse_json
from gpuready.data.unsupported import MEDIA_FIELDS, has_chat_field, require_supported
from gpuready.model.template import reasoning_of

ROLES = ("system", "user", "assistant", "tool")
# How OpenAI, ms-swift, axolotl and others say whether a turn is trained.
FLAGS = ("weight", "loss", "train", "training")
_FLAG_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}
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


def is_document(row: Row) -> bool:
    return row.get("messages") is None and "text" in row


def validate(row: Any) -> None:
    if not isinstance(row, dict):
        raise BadRow(f"the row is {kind_of(row)}, not an object")
    if len(row) > 1:
        require_supported(row)
    if is_document(row):
        _validate_document(row)
    else:
        _validate_chat(row)


def _validate_document(row: Row) -> None:
    if not isinstance(text := row["text"], str):
        raise BadRow(f"`text` is {kind_of(text)}, not text")
    if not text.strip():
        raise BadRow("`text` is empty")
    if has_chat_field(row):
        raise BadRow("`messages` is missing, and `text` is not all that the row says")


def _validate_chat(row: Row) -> None:
    messages = row.get("messages")
    if not isinstance(messages, list) or not messages:
        found = "missing" if messages is None else "empty" if messages == [] else kind_of(messages)
        raise BadRow(f"`messages` is {found}")
    tools = row.get("tools")
    if tools is not None and not (
        isinstance(tools, list) and all(isinstance(t, dict) for t in tools)
    ):
        raise BadRow("`tools` is not a list of objects")
    if not isinstance(row.get("chat_template_kwargs") or {}, dict):
        raise BadRow("`chat_template_kwargs` is not an object")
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
    if len(message) > 2 and (problem := _extras_problem(message)):
        return problem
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


def _extras_problem(message: Row) -> str | None:
    require_supported({key: message[key] for key in message.keys() & MEDIA_FIELDS})
    if not isinstance(reasoning := reasoning_of(message), str | None):
        return f"has {kind_of(reasoning)} as its reasoning, not text"
    for key in FLAGS:
        if message.get(key) is not None and not _flag(message[key]) >= 0:
            return f"has the {key} {message[key]!r:.30}, which is not true, false, 0 or 1"
    return None


def _flag(value: Any) -> float:
    word = str(value).strip().lower()
    try:
        return _FLAG_WORDS[word] if word in _FLAG_WORDS else float(word)
    except ValueError:
        return -1


def weight_of(message: Row) -> float | None:
    """None if the message has no flag."""
    if len(message) <= 2:
        return None
    return min((_flag(message[key]) for key in FLAGS if message.get(key) is not None), default=None)


def is_trained(answer: Row) -> bool:
    return weight_of(answer) != 0


def parse_arguments(arguments: Any) -> Any:
    """OpenAI gives a call's arguments as JSON text."""
    try:
        given_as_text = isinstance(arguments, str) and arguments.strip()
        return parse_json(arguments) if given_as_text else arguments or {}
    except ValueError as error:
        raise BadRow(f"a tool call's arguments: {error}") from None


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
    if is_document(row):
        return digest(row["text"].encode())
    parts = (row["messages"], row.get("tools") or None, row.get("chat_template_kwargs") or None)
    return digest(_canonical(parts))


def prompt_digest(row: Row, seed: int = 0) -> int:
    """Of the first user message or the whole document, whatever its case and spacing."""
    asked = (
        message["content"] for message in row.get("messages") or () if message["role"] == "user"
    )
    first = row["text"] if is_document(row) else next(asked)
    return digest(" ".join(first.casefold().split()).encode(), seed)


def is_synthetic(row: Row) -> bool:
    marks = (row.get("provenance"), row.get("source"))
    return str(row.get("synthetic")).lower() in ("true", "yes", "1") or "synthetic" in (
        str(m).lower() for m in marks
    )


def category_of(row: Row) -> str:
    """Empty if it has none. `Math` and `math` are one category."""
    return str(row.get("category") or "").strip().lower()
