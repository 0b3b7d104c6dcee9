"""The one place that takes credentials out of what we print and report."""

from __future__ import annotations

import dataclasses
import html
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, TypeVar, cast
from urllib.parse import quote

from gpuready.base.secret_patterns import (
    HIDDEN,
    Span,
    is_secret,
    is_secret_name,
    looks_random,
    secrets_in,
)

_T = TypeVar("_T")
_SHORTEST_SECRET = 8  # shorter values, such as `false`, would be found everywhere
_HOMES = r"(?<![\w.])(?:(?:/home|/Users|/mnt/[a-z]/Users)/[^/\s]+|\w:\\Users\\[^\\\s]+)"


def redact(text: str, *, in_data: bool = False) -> str:
    """With `in_data`, as for a row or a model's answer, only what looks like a real key goes."""
    return _redact(text, in_data, _secret_values())


def redact_all(value: _T, data_fields: Collection[str] = ()) -> _T:
    """A copy of a report, or of what JSON can hold, with each text in it redacted."""
    secrets = _secret_values()

    def clean(item: Any, name: str, in_data: bool) -> Any:
        in_data = in_data or name in data_fields
        if isinstance(item, str | PurePath):
            is_named = is_secret(text := str(item), is_secret_name(name), in_data=in_data)
            cleaned = HIDDEN if is_named else _redact(text, in_data, secrets)
            return item if cleaned == text else type(item)(cleaned)
        if isinstance(item, Mapping):
            return {clean(k, "", in_data): clean(v, str(k), in_data) for k, v in item.items()}
        if isinstance(item, list | tuple):
            flags = ("", *(w if isinstance(w, str) and w.startswith("--") else "" for w in item))
            items = [clean(w, flag, in_data) for w, flag in zip(item, flags, strict=False)]
            return items if isinstance(item, list) else tuple(items)
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            names = (field.name for field in dataclasses.fields(item) if field.init)
            changes = {name: clean(getattr(item, name), name, in_data) for name in names}
            return dataclasses.replace(item, **changes)
        return item

    return cast(_T, clean(value, "", False))


def without_homes(text: str) -> str:
    """For text that is meant to be posted."""
    if (home := str(Path.home())) != "/":
        text = re.sub(rf"(?<![\w.]){re.escape(home)}\b", "~", text)
    return re.sub(_HOMES, "~", text)


def _redact(text: str, in_data: bool, secrets: Collection[str]) -> str:
    kept, end = list[str](), 0
    for span in sorted({*secrets_in(text, in_data=in_data), *_places_of(secrets, text)}):
        if span.start > end or not kept:
            kept += [text[end : span.start], HIDDEN]
        end = max(end, span.end)
    return "".join([*kept, text[end:]])


def _places_of(secrets: Collection[str], text: str) -> Iterator[Span]:
    for secret in secrets:
        if secret in text:
            # A password such as `training` must not break every path that holds the word.
            is_word = secret.isalpha() and not looks_random(secret)
            pattern = rf"(?<![\w/.-]){secret}(?![\w/-]|\.\w)" if is_word else re.escape(secret)
            yield from (Span(*match.span()) for match in re.finditer(pattern, text))


def _secret_values() -> list[str]:
    """Of the environment's variables, also as Python, a URL and a page would spell them."""
    named = (
        (os.environ[name].strip(), kind) for name in os.environ if (kind := is_secret_name(name))
    )
    return [
        spelling
        for value, kind in named
        if len(value) >= _SHORTEST_SECRET and is_secret(value, kind)
        for spelling in {
            value,
            repr(value)[1:-1],
            quote(os.fsencode(value), ""),
            html.escape(value),
        }
    ]
