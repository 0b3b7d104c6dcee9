"""Turning records of every known layout into `{"messages": ...}` rows."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any

from gpuready.base.errors import UserError
from gpuready.base.suggestions import suggest
from gpuready.data.conversation import kind_of, validate
from gpuready.data.record import BadRow, Row, parse_json
from gpuready.data.turns import to_messages

PARTS = ("prompt", "completion", "input", "system", "messages", "tools", "category")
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
}
_CARRIED = ("provenance", "source", "synthetic", "expected")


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

    def recognises(self, names: Collection[str]) -> bool:
        return bool(self._layout(tuple(names)))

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
        if lacking := [name for name in self._given.values() if name not in names]:
            return f"there is no field {lacking[0]} (found: {found})", suggest(lacking[0], names)
        return (
            f"no known layout has these fields: {found}",
            "map them with --columns prompt=NAME,completion=NAME",
        )

    def convert(self, record: Any) -> Row:
        """Raises BadRow unless the result is fit to train on."""
        if isinstance(record, list):
            record = {"messages": record}
        if not isinstance(record, dict):
            raise BadRow(f"the record is {kind_of(record)}, not an object")
        fields = {field_name(name): value for name, value in record.items()}
        # Parquet gives every row every column, so a layout with no values yields to one with some.
        filled = tuple(name for name, value in fields.items() if value is not None)
        layout = self._layout(filled) or self._layout(tuple(fields))
        if not layout:
            raise UnknownLayout(*self.complaint(fields))
        parts = {part: fields[name] for part, name in layout.items()}
        row: Row = {"messages": to_messages(_turns(parts, layout))}
        if tools := _structured(parts.get("tools"), "tools"):
            row["tools"] = [_tool(tool) for tool in tools] if isinstance(tools, list) else tools
        nested = fields.get("metadata")
        labels = {**(nested if isinstance(nested, dict) else {}), **fields}
        if (category := parts.get("category", labels.get("category"))) not in (None, ""):
            row["category"] = str(category).strip()
        row |= {name: labels[name] for name in _CARRIED if labels.get(name) not in (None, "")}
        validate(row)
        return row

    def _choose_layout(self, names: tuple[str, ...]) -> dict[str, str]:
        for known in LAYOUTS:
            layout = {**known, **self._given}
            flat_asked = "prompt" in self._given or "completion" in self._given
            if ("messages" in known and flat_asked) or not {*layout.values()} <= {*names}:
                continue
            free = [name for name in names if name not in layout.values()]
            optional = {
                p: n for p, aliases in _OPTIONAL.items() for n in reversed(aliases) if n in free
            }
            return {**optional, **layout}
        return {}


class UnknownLayout(BadRow):
    def __init__(self, reason: str, fix: str):
        super().__init__(reason)
        self.fix = fix


def _turns(parts: Row, layout: Mapping[str, str]) -> list[Any]:
    if "messages" in parts:
        turns = _structured(parts["messages"], layout["messages"])
        if not isinstance(turns, list):
            raise BadRow(f"`{layout['messages']}` is {kind_of(turns)}, not a list")
    elif isinstance(parts["prompt"], list) and isinstance(parts["completion"], list):
        turns = parts["prompt"] + parts["completion"]
    else:
        prompt, extra, completion = (
            _text(parts, part, layout) for part in ("prompt", "input", "completion")
        )
        if not completion.strip() or not (prompt + extra).strip():
            raise BadRow(f"`{layout['prompt' if completion.strip() else 'completion']}` is empty")
        asked = "\n\n".join(text for text in (prompt, extra) if text.strip())
        turns = [
            {"role": role, "content": text}
            for exchange in (*_history(parts.get("history")), (asked, completion))
            for role, text in zip(("user", "assistant"), exchange, strict=True)
        ]
    system = _text(parts, "system", layout)
    return [{"role": "system", "content": system}, *turns] if system.strip() else turns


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
    bare = isinstance(tool, dict) and "function" not in tool
    return {"type": "function", "function": tool} if bare else tool
