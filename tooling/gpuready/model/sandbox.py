"""Jinja's sandbox, with limits on the time and the memory that one rendering may take."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from jinja2 import Template, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_CPU_SECONDS = 3
MAX_CHARACTERS = 64_000_000
_MAX_NUMBER_BITS = 100_000
_FREE_STEPS = 200  # an ordinary rendering ends sooner, and never reads the clock
_SHORT_LOOP = 16
_PADDERS = ("center", "ljust", "rjust", "zfill", "indent", "expandtabs")


class Runaway(Exception):
    """The template went past a limit."""


class Sandbox(ImmutableSandboxedEnvironment):
    """Loops and calls are counted, and values measured where they could multiply."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, **options: Any):
        super().__init__(**options)
        self._safe: dict[tuple[type, str], bool] = {}
        self._steps = 0
        self._deadline: float | None = None
        self.filters |= {"_counted": self._counted, "_bounded": _bounded}
        self.filters |= {name: _padder(self.filters[name]) for name in ("center", "indent")}
        self.filters["replace"] = _replace
        del self.globals["lipsum"]  # loops where we cannot count
        self.written = 0  # characters of the rendering so far

    def load(self, source: str) -> Template:
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _filtered(loop.iter, "_counted")
        for assignment in list(tree.find_all(nodes.Assign)):
            if not isinstance(assignment.node, nodes.Const | nodes.Getattr | nodes.Getitem):
                assignment.node = _filtered(assignment.node, "_bounded")
        for block in list(tree.find_all(nodes.AssignBlock)):
            block.filter = nodes.Filter(block.filter, "_bounded", [], [], None, None)
        tree.set_environment(self)
        return self.from_string(tree)

    def run(self, template: Template, variables: Mapping[str, Any]) -> str:
        self._steps, self._deadline = 0, None
        # `Template.render` spends most of its time merging the globals anew for each call.
        context = template.new_context(variables, shared=True)  # type: ignore[arg-type]
        parts, self.written = [], 0
        for part in template.root_render_func(context):
            parts.append(part)
            self.written += len(part)
            if self.written > MAX_CHARACTERS:
                _require_size(self.written)
        return "".join(parts)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """That depends only on the name and the owner's type, so the slow test is made once."""
        if (key := (type(obj), attr)) not in self._safe:
            self._safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._safe[key]

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._step(1)
        if isinstance(text := getattr(function, "__self__", None), str):
            if function.__name__ == "replace":
                return _replace(text, *args, **kwargs)
            if function.__name__ in _PADDERS:
                return _padder(function)(*args, **kwargs)
        for argument in args:
            _bounded(argument)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > _MAX_NUMBER_BITS:
                raise Runaway(f"makes a number of more than {_MAX_NUMBER_BITS:,} bits")
        for items, times in ((left, right), (right, left)):
            if isinstance(items, Sized) and isinstance(times, int):
                _require_size(len(items) * times)
        return super().call_binop(context, operator, left, right)

    def _counted(self, items: Iterable[Any]) -> Iterable[Any]:
        if type(items) is list and len(items) <= _SHORT_LOOP:
            self._step(len(items))
            return items
        return self._one_by_one(items)

    def _one_by_one(self, items: Iterable[Any]) -> Iterator[Any]:
        for number, item in enumerate(items):
            if not number % _SHORT_LOOP:
                self._step(_SHORT_LOOP)
            yield item

    def _step(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _FREE_STEPS:
            # CPU time, so that a busy machine cannot fail a good template.
            self._deadline = self._deadline or time.thread_time() + MAX_CPU_SECONDS
            if time.thread_time() > self._deadline:
                raise Runaway(f"takes more than {MAX_CPU_SECONDS} s of CPU time for one chat")
            self._steps = _FREE_STEPS - 2 * _SHORT_LOOP


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


def _require_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise Runaway(f"makes a text or a list longer than {MAX_CHARACTERS:,}")


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _require_size(len(value))
    return value


def _padder(pad: Callable[..., str]) -> Callable[..., str]:
    def bounded(*args: Any, **kwargs: Any) -> str:
        _require_size(sum(n for n in (*args, *kwargs.values()) if isinstance(n, int)))
        return pad(*args, **kwargs)

    return bounded


def _replace(text: Any, old: Any, new: Any, count: int | None = None) -> str:
    whole, part, other = str(text), str(old), str(new)
    _require_size(whole.count(part) * len(other))
    return whole.replace(part, other, -1 if count is None else count)
