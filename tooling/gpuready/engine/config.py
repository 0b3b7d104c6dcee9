"""A model's config.json, read as transformers 4 and 5 each write it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gpuready.engine.errors import Unsupported
from gpuready.model.errors import Damaged


class Config:
    def __init__(self, stated: Mapping[str, Any], defaults: Mapping[str, Any]):
        self._defaults = defaults
        # transformers 5 gathers in rope_parameters what was rope_theta and rope_scaling, and keeps
        # them by the kind of layer where a model has two.
        newer = _section(stated, "rope_parameters")
        self.window_rope = _section(newer, "sliding_attention")
        rope = {**(_section(newer, "full_attention") or newer), **_section(stated, "rope_scaling")}
        if "rope_theta" in self.window_rope:
            rope["rope_local_base_freq"] = self.window_rope["rope_theta"]
        self.rope_type = str(rope.get("rope_type") or rope.get("type") or "default")
        self._values = {**defaults, **stated, **rope}

    def get(self, key: str) -> Any:
        """A stated null is None, since it turns a feature off."""
        return self._values.get(key)

    def require(self, key: str, implemented: object) -> None:
        if (found := self.get(key)) not in (None, implemented):
            raise Unsupported(f"the setting {key} = {str(found)[:60]}")

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key)
        value = self._defaults.get(key, default) if value is None else value
        if not isinstance(value, int | float) or not 0 < value < 1 << 31:
            raise Damaged(f"config.json has {key} = {value!r}, where a positive number is needed")
        return float(value)

    def whole(self, key: str, default: int | None = None) -> int:
        return max(int(self.number(key, default)), 1)

    def count(self, key: str) -> int:
        return self.whole(key) if self.get(key) else 0

    def sequence(self, key: str) -> Sequence[Any]:
        if not isinstance(values := self.get(key) or [], list):
            raise Damaged(f"config.json has {key} = {str(values)[:60]}, where a list is needed")
        return values

    @property
    def heads(self) -> int:
        return self.whole("num_attention_heads")

    @property
    def head_dim(self) -> int:
        return self.whole("head_dim", self.whole("hidden_size") // self.heads)

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.number("partial_rotary_factor", 1))


def _section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    if not isinstance(section := config.get(key) or {}, Mapping):
        raise Damaged(f"config.json has {key} = {str(section)[:60]}, where an object is needed")
    return section
