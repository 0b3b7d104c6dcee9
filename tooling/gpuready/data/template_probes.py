"""A chat template's habits, found by giving it small conversations."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from gpuready.data.record import Row
from gpuready.model.template import ChatTemplate, RunawayTemplate, TemplateError
from gpuready.model.tokenizer import Tokenizer

_SAID = "9173-5528"
_ARGUMENTS = {"key": _SAID}
_CALL_ID = "a1b2c3d4e"  # Mistral demands nine letters and digits
_QUESTION = {"role": "user", "content": "Why?"}
_ANSWER = {"role": "assistant", "content": _SAID}
_RESULT = {"role": "tool", "name": "f", "tool_call_id": _CALL_ID, "content": "Done."}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "Do.", "parameters": _PARAMETERS}}
]


class CallForm(NamedTuple):
    content: Row  # of a call that has no text: an empty text, no such key, or null
    as_text: bool  # its arguments as JSON text, rather than as an object


def any_of(tokens: Iterable[str | None]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class TemplateProbes:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate):
        self._template, self._tokenizer = template, tokenizer
        self.stop = any_of(map(tokenizer.backend.id_to_token, sorted(tokenizer.stop_ids)))

    @cached_property
    def header(self) -> str:
        """What the generation prompt adds after a question."""
        asked = self._render([_QUESTION], None)
        prompt = self._render([_QUESTION], None, prompt=True)
        return prompt.removeprefix(asked) if asked and prompt.startswith(asked) else ""

    def call_form(self, *, has_content: bool) -> CallForm:
        """The row's own way to say that a call has no text, unless another fares better."""
        return next(
            (f for f in self._best_forms if bool(f.content) == has_content), self._best_forms[0]
        )

    @cached_property
    def _best_forms(self) -> list[CallForm]:
        contents: list[Row] = [{"content": ""}, {}, {"content": None}]
        forms = [CallForm(content, as_text) for as_text in (False, True) for content in contents]
        scores = list(map(self._score, forms))
        best = [form for form, score in zip(forms, scores, strict=True) if score == max(scores)]
        return [form for form in best if form.content != {"content": None}] or best

    def _score(self, form: CallForm) -> tuple[bool, bool]:
        """Some templates fail on an object, some print it as Python would, and some quote text."""
        text = self._render([_QUESTION, _call(form)], _TOOLS)
        as_text = json.dumps(_ARGUMENTS)
        whole = as_text in text if form.as_text else _SAID in text and repr(_ARGUMENTS) not in text
        return whole, bool(self.stop.search(text.partition(_SAID)[2]))

    @cached_property
    def stop_after_answer(self) -> str:
        """GLM leaves its stop token to the next turn, where it is that speaker's role."""
        return self._left_to_next_turn([_QUESTION, _ANSWER], _QUESTION, None)

    @cached_property
    def stop_after_call(self) -> str:
        call = _call(self._best_forms[0])
        return self._left_to_next_turn([_QUESTION, call], _RESULT, _TOOLS)

    @cached_property
    def earlier_end(self) -> re.Pattern[str]:
        """gpt-oss stops after its last answer, and closes earlier ones with another token."""
        control = any_of(self._tokenizer.control_tokens.values())
        after = self._after([_QUESTION, _ANSWER, _QUESTION], None).lstrip()
        token = control.match(after)
        # With no second token to begin the next turn, this one does so, and closes nothing.
        closes = token and control.match(after[token.end() :].lstrip())
        stops = self.stop.search(self._after([_QUESTION, _ANSWER], None))
        return any_of([token[0]] if token and closes and stops else [])

    def _left_to_next_turn(self, messages: list[Row], following: Row, tools: Any) -> str:
        closing, going_on = self._after(messages, tools), self._after([*messages, following], tools)
        if not going_on.startswith(closing) or self.stop.search(closing):
            return ""
        more = going_on[len(closing) :]
        stop = self.stop.search(more)
        return more[: stop.end()] if stop and not more[: stop.start()].strip() else ""

    def _after(self, messages: list[Row], tools: Any) -> str:
        return self._render(messages, tools).partition(_SAID)[2]

    def _render(self, messages: list[Row], tools: Any, *, prompt: bool = False) -> str:
        try:
            return self._template.render(messages, tools, add_generation_prompt=prompt)
        except RunawayTemplate:
            raise
        except TemplateError:
            return ""


def _call(form: CallForm) -> Row:
    arguments = json.dumps(_ARGUMENTS) if form.as_text else _ARGUMENTS
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", **form.content, "tool_calls": [call]}
