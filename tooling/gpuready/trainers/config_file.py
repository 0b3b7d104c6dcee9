"""Another trainer's config, read a key at a time. It remembers which keys were understood."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import inspect

from gpuready.findings import Finding, Place, failed
from gpuready.plan.run_plan import Setting
from gpuready.recipe.document import LARGEST_INTEGER, Document, KeyPath
from gpuready.recipe.wording import expectation

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=1)]
Amount = Annotated[float, msgspec.Meta(ge=0)]


def key_path(key: str) -> KeyPath:
    """Of a key such as `datasets[0].path`."""
    return tuple(int(i) if i else name for i, name in re.findall(r"\[(\d+)\]|([^.[]+)", key))


class ConfigFile:
    def __init__(self, path: Path, document: Document):
        self.path, self.document = path, document
        self.values: dict[str, Any] = document.value if isinstance(document.value, dict) else {}
        self.problems: dict[str, Finding] = {}  # by key, for values that are of the wrong kind
        self.side_problems: dict[str, Finding] = {}  # in the files that it names
        self._read: set[str | int] = set()

    def __getitem__(self, key: str) -> Any:
        """As written. None if it is absent or has no value, which the trainers treat alike."""
        value: Any = self.values
        path = key_path(key)
        self._read.add(path[0])
        for part in path:
            if isinstance(value, dict):
                value = value.get(part)
            elif isinstance(value, list) and isinstance(part, int) and part < len(value):
                value = value[part]
            else:
                return None
        return value

    def get(self, key: str, kind: Any, default: T) -> Setting[T]:
        """The value as that type. If it is not one, the default, and a problem is noted."""
        if (value := self[key]) is None:
            return self.setting(key, default)
        try:
            converted = msgspec.convert(value, kind, strict=False)
            if isinstance(converted, float) and not abs(converted) <= LARGEST_INTEGER:
                raise msgspec.ValidationError
        except msgspec.ValidationError:
            fix = expectation(inspect.type_info(kind), value)
            self.problems[key] = self.fault(key, f"{key} is {value!r:.60}", fix)
            converted = default
        return self.setting(key, converted)

    def flag(self, key: str, default: bool = False) -> Setting[bool]:
        return self.get(key, bool, default)

    def setting(self, key: str, value: T) -> Setting[T]:
        """A value that follows from this key."""
        return Setting(value, key, self.place(key), self[key] is None)

    def first(self, *keys: str) -> str:
        """Of a key's spellings the one that is set, or else the first."""
        return next((key for key in keys if self[key] is not None), keys[0])

    def place(self, key: str) -> tuple[Place, ...]:
        return (self.document.place(self.path, *key_path(key)),)

    def fault(self, key: str, detail: str, fix: str) -> Finding:
        return failed("config.bad-value", detail, fix, self.place(key))

    def resolve(self, path: str | Path) -> Path:
        """All three trainers start a relative path at the working folder."""
        return Path.cwd() / path

    @property
    def unread(self) -> tuple[str, ...]:
        """The keys with a value that nothing has asked for."""
        return tuple(k for k, v in self.values.items() if v is not None and k not in self._read)

    def acknowledge(self, *keys: str) -> None:
        """Keys that we know to need no judgement."""
        self._read.update(keys)
