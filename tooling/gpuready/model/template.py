"""Chat templates, rendered in a sandbox with the helpers that transformers gives them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn, cast

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from gpuready.base.errors import UserError
from gpuready.model.errors import Damaged
from gpuready.model.sandbox import Runaway, Sandbox

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class TemplateError(UserError):
    """The template refused a conversation, or crashed on it."""


class RunawayTemplate(TemplateError):
    """The template went past a limit of time or size, so trying it again would be as slow."""


class Marked(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # ranges of its characters, in order


class _GenerationTag(Extension):
    """`{% generation %}` marks what transformers calls the assistant's tokens."""

    tags = {"generation"}  # noqa: RUF012

    def __init__(self, environment: Sandbox):
        super().__init__(environment)
        self._sandbox = environment
        self.used = False
        self.spans: list[tuple[int, int]] = []

    def parse(self, parser: Parser) -> nodes.Node:
        self.used, line = True, next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("record"), [], [], body).set_lineno(line)

    def record(self, caller: Callable[[], str]) -> str:
        text = caller()
        self.spans.append((self._sandbox.written, self._sandbox.written + len(text)))
        return text


def reasoning_of(message: Mapping[str, Any]) -> Any:
    return next((message[key] for key in REASONING_FIELDS if message.get(key) is not None), None)


def normalize(message: Mapping[str, Any]) -> dict[str, Any]:
    """As transformers does: null keys go, and reasoning gets the names that templates use."""
    kept = {key: value for key, value in message.items() if value is not None}
    if (reasoning := reasoning_of(kept)) is None:
        return kept
    return {"thinking": reasoning, **kept, "reasoning_content": reasoning}


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: Mapping[str, str], tool_source: str | None = None
    ):
        """Some models keep a second template, for conversations that have tools."""
        self.source, self.tool_source = source, tool_source
        self._sandbox = environment = Sandbox(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        environment.filters["tojson"] = _to_json
        self._tag = cast(_GenerationTag, environment.extensions[_GenerationTag.identifier])
        try:
            self._template = environment.load(source)
            self._tool_template = environment.load(tool_source) if tool_source else self._template
        except jinja2.TemplateSyntaxError as error:
            detail = f"line {error.lineno} of the chat template is not valid Jinja: {error.message}"
            raise Damaged(detail, "correct the template") from error
        except (RecursionError, SyntaxError, ValueError) as error:
            detail = f"the chat template cannot be compiled: {error}"
            raise Damaged(detail, "correct the template") from error
        self.marks_generation = self._tag.used
        self._variables = {
            **environment.globals,
            **special_tokens,
            "documents": None,
            "raise_exception": _raise_exception,
            "strftime_now": datetime.now().strftime,
        }

    def apply(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Any] | None = None,
        *,
        add_generation_prompt: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> Marked:
        """As `apply_chat_template`. The spans are those of `{% generation %}` blocks."""
        if not messages or not all(isinstance(message, Mapping) for message in messages):
            raise TemplateError("a conversation must be a list of one or more messages")
        turns = list(map(normalize, messages))
        text = self.render(
            turns, tools, add_generation_prompt=add_generation_prompt, options=options
        )
        return Marked(text, self._tag.spans)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Any] | None = None,
        *,
        add_generation_prompt: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> str:
        """The messages are taken as they are.

        `options` are a template's own switches, such as enable_thinking.
        """
        variables = {
            **self._variables,
            **(options or {}),
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        template, self._tag.spans = self._template if tools is None else self._tool_template, []
        try:
            return self._sandbox.run(template, variables)
        except Runaway as error:
            raise RunawayTemplate(f"the chat template {error}, which is the limit") from error
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateError(f"the chat template failed: {error}") from error
