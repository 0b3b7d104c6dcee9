"""LLaMA-Factory's templates, which are lists of slots and not Jinja, for an adapter's export."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any

from gpuready.training.prompt_format import CONTENT

# Each is text, a role such as {"eos_token"}, or one token as {"token": "<x>"}.
Slots = list[Any]
_SLOTS = ("user", "assistant", "system", "prefix")
_PLAIN = ("default_system", "stop_words", "thought_words", "efficient_eos", "replace_eos")
_NO_MATTER = {
    "name", "format_function", "format_observation", "format_tools", "tool_call_words",
    "mm_plugin", "replace_jinja_template", "enable_thinking", "preserve_thinking",
}  # fmt: skip
_CLASSES: dict[str, dict[str, Any]] = {
    "Template": {},
    "Llama2Template": {"system_in_user": True},
    "ReasoningTemplate": {"reasons": True},
    "Glm47ReasoningTemplate": {"reasons": True, "opens_thought": False},
}


@dataclass(frozen=True, kw_only=True)
class Template:
    user: Slots
    assistant: Slots
    system: Slots
    prefix: Slots
    default_system: str = ""
    stop_words: tuple[str, ...] = ()
    thought_words: tuple[str, str] = ("<think>\n", "\n</think>\n\n")
    efficient_eos: bool = False  # the end token is added once, after the last answer
    replace_eos: bool = False  # with the first stop word
    system_in_user: bool = False
    reasons: bool = False  # an answer with no thought gets an empty one
    opens_thought: bool = True

    @property
    def empty_thought(self) -> str:
        return self.thought_words[0] * self.opens_thought + self.thought_words[1]


def from_arguments(arguments: dict[str, ast.expr]) -> Template | None:
    """None if they are more than the plain values that we can read."""
    given = {name: node for name, node in arguments.items() if name not in _NO_MATTER}
    try:
        kind = ast.unparse(given.pop("template_class")) if "template_class" in given else "Template"
        options = {name: ast.literal_eval(given.pop(name)) for name in _PLAIN if name in given}
        slots = {n: _slots(given.pop(f"format_{n}")) for n in _SLOTS if f"format_{n}" in given}
        return None if given else _with_defaults(slots, options | _CLASSES[kind])
    except (ValueError, LookupError, TypeError):
        return None


def _slots(formatter: ast.expr) -> Slots:
    keywords = formatter.keywords if isinstance(formatter, ast.Call) else []
    return list(ast.literal_eval({argument.arg: argument.value for argument in keywords}["slots"]))


def _with_defaults(slots: dict[str, Slots], options: dict[str, Any]) -> Template:
    answer = [CONTENT] if options.get("efficient_eos") else [CONTENT, {"eos_token"}]
    defaults = {"user": [CONTENT], "assistant": answer, "system": [CONTENT], "prefix": []}
    return Template(**{**defaults, **slots, **options})
