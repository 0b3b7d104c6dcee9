"""Taking values out of a row, with a fault that names the setting wherever one is not there."""

from __future__ import annotations

import json
from typing import Any

from gpuready.base.suggestions import closest
from gpuready.data.conversation import kind_of
from gpuready.data.record import Row
from gpuready.data.rows.faults import Fault
from gpuready.plan.run_plan import Setting

_MOST_NAMED = 12


def column(row: Row, name: Setting[str] | str, otherwise: str = "") -> Any:
    """`name` is a Setting if the user can change it. `otherwise` is another remedy."""
    return _field(row, name, "the data has no column", otherwise)


def part(message: Row, name: Setting[str] | str, otherwise: str = "") -> Any:
    return _field(message, name, "a message has no field", otherwise)


def _field(values: Row, name: Setting[str] | str, lack: str, otherwise: str) -> Any:
    wanted = name if isinstance(name, str) else name.value
    if wanted in values:
        return values[wanted]
    reason = f"{lack} {wanted}, only {listed(values)}"
    if isinstance(name, str):
        fix, where = f"rename one to {wanted}", None
    else:
        likely = closest(wanted, values) or (listed(values) if len(values) == 1 else "one of those")
        fix, where = f"set {name.key} to {likely}", name.where
    raise Fault("data.bad-field", reason, fix + (otherwise and f", or {otherwise}"), where or ())


def listed(names: Any) -> str:
    names = list(dict.fromkeys(map(str, names)))
    return ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED) or "nothing"


def wrong_kind(what: str, value: Any, wanted: str) -> Fault:
    kind = "an empty list" if value == [] else kind_of(value).replace("null", "missing or null")
    return Fault("data.bad-field", f"{what} is {kind}, where {wanted} is needed")


def as_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise wrong_kind(what, value, "text")
    return value


def as_messages(value: Any, what: str, *, may_be_empty: bool = False) -> list[Row]:
    if not isinstance(value, list) or not (value or may_be_empty):
        raise wrong_kind(what, value, "a list of messages")
    for message in value:
        if not isinstance(message, dict):
            raise wrong_kind(f"a message in {what}", message, "an object")
    return value


def as_token_ids(value: Any, what: str) -> list[int]:
    if not isinstance(value, list) or not all(isinstance(number, int) for number in value):
        raise wrong_kind(what, value, "a list of token ids")
    return value


def decoded(value: Any, what: str) -> Any:
    """A value that may be stored as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise Fault("data.bad-field", f"{what} is text that is not valid JSON") from None
