"""`--set section.key=value`: a config's values, changed for one command."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpuready.base.errors import UserError
from gpuready.recipe import document
from gpuready.recipe.document import Document, KeyPath

_KEY = re.compile(r"[^\W\d][\w-]*(\.[\w-]+|\[[0-9]{1,9}\])*")


def apply(content: Document, overrides: Sequence[str]) -> Document:
    """Of two for one key, the later wins."""
    if not overrides or not isinstance(content.value, dict | None):
        return content  # the reader explains a file that is no mapping
    values, paths = copy.deepcopy(content.value or {}), []
    for override in overrides:
        path, value = _parse(override)
        _assign(values, path, value)
        paths.append(path)
    problems = tuple(
        problem
        for problem in content.problems
        if problem.kind != "bad-value" or not any(problem.path[: len(p)] == p for p in paths)
    )
    return replace(content, value=values, problems=problems, overridden=tuple(paths))


def as_lines(overrides: Sequence[str]) -> str:
    """As a remedy spells settings: `a: 1 and b: 2`."""
    last = {key.strip(): text.strip(" ") for key, _, text in (o.partition("=") for o in overrides)}
    return " and ".join(f"{key}: {text or 'null'}" for key, text in last.items())


def _parse(override: str) -> tuple[KeyPath, Any]:
    key, equals, text = (part.strip(" ") for part in override.partition("="))
    parts = re.findall(r"[\w-]+", key)
    if not equals or not _KEY.fullmatch(key) or len(parts) > document.MOST_LEVELS:
        raise UserError(
            f"--set cannot be {override!r:.80}", "write it as key=value, such as lora.r=8"
        )
    try:
        parsed = document.parse(text)
        fault = parsed.problems[0].detail.replace("the file", "it") if parsed.problems else None
    except document.Unreadable as error:
        fault = error.detail
    if fault:
        raise UserError(
            f"the value of --set {key:.80} cannot be read as YAML: {fault}",
            f"""if it is text, quote it twice: --set "{key:.80}='...'\"""",
        )
    return tuple(int(p) if re.fullmatch("[0-9]{1,9}", p) else p for p in parts), parsed.value


def _assign(holder: Any, path: KeyPath, value: Any) -> None:
    for depth, part in enumerate(path):
        flag, name = f"--set {document.dotted(path)}", document.dotted(path[:depth])
        if isinstance(part, int) and not (isinstance(holder, list) and part < len(holder)):
            fix = f"count from 0, or set the whole list: --set '{name}=[...]'"
            raise UserError(f"{flag}: {name} has no item {part}", fix)
        if isinstance(part, str) and not isinstance(holder, dict):
            first = f"{name}[0].{part}" if isinstance(holder, list) else f"{name} itself"
            raise UserError(f"{flag}: {name} does not hold keys", f"set {first}")
        if depth == len(path) - 1:
            holder[part] = value
        elif (holder[part] if isinstance(part, int) else holder.get(part)) is None:
            holder[part] = {}
        holder = holder[part]
