"""Turning records of every known layout into rows of `messages` or `text`."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any

from gpuready.base.errors import UserError
from gpuready.base.suggestions import suggest
from gpuready.data.conversation import kind_of, validate
from gpuready.data.record import BadRow, Record, Row, parse_json
from gpuready.data.turns import to_messages
from gpuready.data.unsupported import has_chat_field, preference_pair, require_supported

PARTS = (
    "prompt", "completion", "input", "system", "reasoning", "messages", "tools", "text", "category",
)  # fmt: skip
# Each layout gives the field that holds each part. The first whose fields are all there applies.
LAYOUTS: tuple[dict[str, str], ...] = (
    {"messages": "messages"},  # OpenAI
    {"messages": "conversations"},  # ShareGPT
    {"messages": "conversation"},
    {"prompt": "instruction", "completion": "output"},  # Alpaca
    {"prompt": "instruction", "completion": "response"},
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "prompt", "completion": "response"},
    {"prompt": "question", "completion": "answer"},
    {"prompt": "input", "completion": "output"},
)
_OPTIONAL = {
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "category": ("category",),
    "history": ("history",),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
_CARRIED = ("provenance", "source", "synthetic", "expected")
_MOST_IGNORED = 200


@functools.lru_cache(maxsize=1024)
def field_name(name: str) -> str:
    return "_".join(name.strip("\ufeff").lower().split())


class Columns:
    """Which field holds which part of a conversation: as the user says, or else as we recognise."""

    def __init__(self, mapping: Mapping[str, str] | None = None):
        self._given = {part: field_name(name) for part, name in (mapping or {}).items()}
        for part in self._given:
            if part not in PARTS:
                raise UserError(f"columns cannot map {part!r}", suggest(part, PARTS))
        self._layout = functools.lru_cache(maxsize=256)(self._choose_layout)
        self.maps_chats = not self._given.keys().isdisjoint(("prompt", "completion", "messages"))
        if self.maps_chats and "text" in self._given:
            raise UserError("columns map both text and a conversation", "keep one of them")
        self._trained = [
            self._given[p] for p in ("completion", "messages", "text") if p in self._given
        ]
        self.ignored: set[str] = set()  # the fields that held something and were not used

    def holds_chats(self, names: Collection[str]) -> bool:
        layout = self._layout(tuple(names))
        return bool(layout) and "text" not in layout

    def used(self, names: Collection[str]) -> list[str]:
        return list(self._layout(tuple(names)).values())

    def complaint(self, names: Collection[str]) -> tuple[str, str]:
        """Why fields with these names cannot be read, and the remedy."""
        found = f"{', '.join(names):.200}" or "none"
        if "input_ids" in names:
            return (
                f"it is already tokenized ({found})",
                "give the text that the tokens were made from",
            )
        if {"role", "content"} <= {*names} and not self._given:
            fix = 'put each conversation on one line, as {"messages": [...]}'
            return f"a record is one message ({found}), not a conversation", fix
        if {"chosen", "rejected"} <= {*names} and not self._given:
            pair = preference_pair("chosen", "rejected", names, as_turns=False)
            return pair.reason, pair.fix or ""
        if lacking := [name for name in self._given.values() if name not in names]:
            return f"there is no field {lacking[0]} (found: {found})", suggest(lacking[0], names)
        return (
            f"no known layout has these fields: {found}",
            "map them with --columns prompt=NAME,completion=NAME, or text=NAME for plain text",
        )

    def convert_record(self, record: Record) -> Row:
        if record.error:
            raise BadRow(record.error)
        return self.convert(record.value)

    def convert(self, record: Any) -> Row:
        """Raises BadRow unless the result is fit to train on."""
        if isinstance(record, list):
            record = {"messages": record}
        if not isinstance(record, dict):
            raise BadRow(f"the record is {kind_of(record)}, not an object")
        fields = {field_name(name): value for name, value in record.items()}
        require_supported(fields, self._trained)
        # Parquet gives every row every column, so a layout with no values yields to one with some.
        filled = tuple(name for name, value in fields.items() if value is not None)
        layout = self._layout(filled) or self._layout(tuple(fields))
        if not layout:
            raise UnknownLayout(*self.complaint(fields), list(fields))
        parts = {part: fields[name] for part, name in layout.items()}
        unused = {name for name in filled if name not in layout.values() and fields[name] != ""}
        row = (
            {"text": _text(parts, "text", layout)}
            if "text" in parts
            else _chat(parts, layout, unused)
        )
        nested = fields.get("metadata")
        labels = {**(nested if isinstance(nested, dict) else {}), **fields}
        if (category := parts.get("category", labels.get("category"))) not in (None, ""):
            row["category"] = str(category).strip()
        row |= {name: labels[name] for name in _CARRIED if labels.get(name) not in (None, "")}
        validate(row)
        if isinstance(nested, dict) and "metadata" in unused:
            unused.remove("metadata")
            unused.update(f"metadata.{key}" for key in nested if key not in (*_CARRIED, "category"))
        if len(self.ignored) < _MOST_IGNORED:
            self.ignored |= unused.difference(_CARRIED)
        return row

    def _choose_layout(self, names: tuple[str, ...]) -> dict[str, str]:
        flat_asked = "prompt" in self._given or "completion" in self._given
        known = [layout for layout in LAYOUTS if not (flat_asked and "messages" in layout)]
        if "text" in self._given:
            known = [{}]
        elif not self.maps_chats and not has_chat_field(names):
            known.append({"text": "text"})
        for layout in ({**layout, **self._given} for layout in known):
            if not {*layout.values()} <= {*names}:
                continue
            free = [name for name in names if name not in layout.values()]
            optional = {
                p: n for p, aliases in _OPTIONAL.items() for n in reversed(aliases) if n in free
            }
            return {p: n for p, n in {**optional, **layout}.items() if _belongs(p, layout)}
        return {}


def _belongs(part: str, layout: Mapping[str, str]) -> bool:
    if "text" in layout:
        return part in ("text", "category")
    return "messages" not in layout or part not in ("input", "history")


class UnknownLayout(BadRow):
    def __init__(self, reason: str, fix: str, names: list[str]):
        super().__init__(reason, fix=fix)
        self.names = names


def _chat(parts: Row, layout: Mapping[str, str], unused: set[str]) -> Row:
    keys: set[str] = set()
    if "messages" in parts:
        turns = _structured(parts["messages"], layout["messages"])
        if not isinstance(turns, list):
            raise BadRow(f"`{layout['messages']}` is {kind_of(turns)}, not a list")
        messages = to_messages(turns, keys)
    elif isinstance(parts["prompt"], list) or isinstance(parts["completion"], list | dict):
        messages = _continuation(parts, layout, keys)
        unused.update(layout[part] for part in ("input", "history") if parts.get(part))
    else:
        messages = to_messages(_exchanges(parts, layout))
    unused.update(f"{layout.get('messages') or layout['prompt']}.{key}" for key in keys)
    if (
        (reasoning := _text(parts, "reasoning", layout))
        and messages
        and isinstance(messages[-1], dict)
    ):
        messages[-1]["reasoning_content"] = reasoning
    if (system := _text(parts, "system", layout)).strip():
        messages.insert(0, {"role": "system", "content": system})
    row: Row = {"messages": messages}
    if tools := _structured(parts.get("tools"), "tools"):
        row["tools"] = [_tool(tool) for tool in tools] if isinstance(tools, list) else tools
    if options := _structured(parts.get("chat_template_kwargs"), "chat_template_kwargs"):
        row["chat_template_kwargs"] = options
    return row


def _continuation(parts: Row, layout: Mapping[str, str], ignored: set[str]) -> list[Any]:
    """Only the completion is trained, whatever answers the prompt holds."""

    def messages(part: str, role: str) -> list[Any]:
        if isinstance(value := parts[part], list | dict):
            return to_messages(value if isinstance(value, list) else [value], ignored)
        return [{"role": role, "content": _text(parts, part, layout)}]

    prompt, completion = messages("prompt", "user"), messages("completion", "assistant")
    if not completion:
        raise BadRow(f"`{layout['completion']}` is empty")
    for message in prompt:
        if isinstance(message, dict) and message["role"] == "assistant":
            message["weight"] = 0
    return prompt + completion


def _exchanges(parts: Row, layout: Mapping[str, str]) -> list[Row]:
    prompt, extra, completion = (
        _text(parts, part, layout) for part in ("prompt", "input", "completion")
    )
    if not completion.strip() or not (prompt + extra).strip():
        raise BadRow(f"`{layout['prompt' if completion.strip() else 'completion']}` is empty")
    asked = "\n\n".join(text for text in (prompt, extra) if text.strip())
    return [
        {"role": role, "content": text}
        for exchange in (*_history(parts.get("history")), (asked, completion))
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def _text(parts: Row, part: str, layout: Mapping[str, str]) -> str:
    value = parts.get(part)
    # A whole number has one spelling. 1.10 and dates do not, so those are refused.
    if value is None or type(value) in (str, int):
        return "" if value is None else str(value)
    raise BadRow(f"`{layout[part]}` is {kind_of(value)}, not text")


def _history(value: Any) -> list[Any]:
    history = _structured(value, "history") or []
    if not isinstance(history, list) or not all(
        isinstance(p, list) and len(p) == 2 for p in history
    ):
        raise BadRow("`history` is not a list of [question, answer] pairs")
    return history


def _structured(value: Any, name: str) -> Any:
    """A table's cell can only hold a list as JSON text, and ShareGPT keeps its tools that way."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except ValueError as error:
        raise BadRow(f"`{name}` is text, and {error}") from None


def _tool(tool: Any) -> Any:
    tool = _structured(tool, "tools")
    bare = isinstance(tool, dict) and "function" not in tool
    return {"type": "function", "function": tool} if bare else tool
