"""Chat templates, rendered in a sandbox with the helpers that transformers gives them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gpuready.base.errors import UserError
from gpuready.model.errors import Damaged


class TemplateError(UserError):
    """The template refused a conversation, or crashed on it."""


class _GenerationTag(Extension):
    """`{% generation %}` marks answers for transformers. We find them for every template."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Whether an attribute is safe depends only on its name and its owner's type, so that slow
    question is asked once."""

    def __init__(self, **options: Any):
        super().__init__(**options)
        self._safe: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._safe:
            self._safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._safe[key]


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]):
        self.source = source
        environment = _Sandbox(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        environment.filters["tojson"] = _to_json
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            detail = f"line {error.lineno} of the chat template is not valid Jinja: {error.message}"
            raise Damaged(detail, "correct the template") from error
        self._variables = {
            **environment.globals,
            **special_tokens,
            "documents": None,
            "raise_exception": _raise_exception,
            "strftime_now": datetime.now().strftime,
        }

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Any] | None = None,
        *,
        add_generation_prompt: bool = False,
    ) -> str:
        variables = {
            **self._variables,
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            # `Template.render` spends most of its time merging the globals anew for each call.
            context = self._template.new_context(variables, shared=True)
            return "".join(self._template.root_render_func(context))
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateError(f"the chat template failed: {error}") from error
