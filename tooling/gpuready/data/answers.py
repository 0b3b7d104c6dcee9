"""Rendering a conversation, and finding the answers in the text, for any chat template."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from gpuready.data.conversation import function_name, is_trained, parse_arguments
from gpuready.data.record import BadRow, Row
from gpuready.data.template_probes import TemplateProbes
from gpuready.model.template import ChatTemplate, RunawayTemplate, TemplateError, normalize
from gpuready.model.tokenizer import Tokenizer

_MARKER = "@@9173-{}@@"
_ANY_MARKER = re.compile(_MARKER.format(r"(\d+)"))
_WITHIN = re.compile(r"\S(?=\s)|>|\S$")  # templates look at how a message begins and ends
_WORD = re.compile(r"\w+")
_THINK, _END_THINK = "<think>", "</think>"
_THINKING_ON = {"thinking": True, "enable_thinking": True}


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # character ranges, each with its end-of-turn token
    stops: bool = True  # whether every answer has one
    excluded: Sequence[tuple[int, int]] = ()  # answers that the row keeps as context only
    dropped: int | None = None  # the first message whose reasoning the template leaves out


class Renderer:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None = None):
        self._template = template or tokenizer.template
        self._probes = TemplateProbes(tokenizer, self._template)
        self._runaway: RunawayTemplate | None = None

    def render(self, row: Row) -> Rendered:
        if self._runaway:  # each row would take as long to fail
            raise BadRow(self._runaway.message, "data.template-error")
        try:
            messages = [m if _is_plain(m) else self._for_template(m) for m in row["messages"]]
            return _Chat(self._template, self._probes, messages, row).locate()
        except TemplateError as error:
            self._runaway = error if isinstance(error, RunawayTemplate) else None
            raise BadRow(error.message, "data.template-error") from None

    def _for_template(self, original: Row) -> Row:
        message = normalize(original)
        if calls := message.pop("tool_calls", None):
            form = self._probes.call_form(has_content="content" in message)
            if not message.get("content"):
                message = {k: v for k, v in message.items() if k != "content"} | form.content
            message["tool_calls"] = [_call_for_template(call, form.as_text) for call in calls]
        return message


def _call_for_template(call: Row, as_text: bool) -> Row:
    function = call.get("function", call)
    arguments = parse_arguments(function.get("arguments") or function.get("parameters"))
    if as_text:
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    function = {**function, "arguments": arguments}
    call = {**call, "function": function} if "function" in call else function
    return {key: value for key, value in call.items() if value is not None}


def _content(message: Row) -> str:
    return message.get("content") or ""


def _is_plain(message: Row) -> bool:
    return len(message) == 2 and "content" in message


class _Chat:
    """An answer runs from where generation would begin to the token that would end it."""

    def __init__(
        self, template: ChatTemplate, probes: TemplateProbes, messages: list[Row], row: Row
    ):
        self._template, self._probes, self._messages = template, probes, messages
        self._tools, self._options = row.get("tools") or None, row.get("chat_template_kwargs")
        self._last = len(messages) - 1
        self._prompt = ""  # the generation prompt of the latest answer
        self._text = self._render(messages)

    def locate(self) -> Rendered:
        self._require_context()
        answers: list[tuple[int, int]] = []
        excluded: list[tuple[int, int]] = []
        stops, dropped, end = True, None, 0
        for index, message in enumerate(self._messages):
            if message["role"] != "assistant":
                continue
            start, limit = self._bounds(index, end)
            trained = is_trained(message)
            said, lost = self._find_content(index, start, limit)
            if lost and trained and index == self._last:
                start, said = self._put_back(lost, start, end)
                limit = len(self._text)
            elif trained and (lost or self._drops_text_beside_call(message)):
                dropped = dropped or index + 1
            end, stopped = self._end(index, start, said, limit)
            (answers if trained else excluded).append((start, end))
            stops &= stopped or not trained
        return Rendered(self._without_generation_prompt(end), answers, stops, excluded, dropped)

    def _render(self, messages: list[Row], *, prompt: bool = False, **options: Any) -> str:
        return self._template.render(
            messages,
            self._tools,
            add_generation_prompt=prompt,
            options={**options, **self._options} if self._options else options,
        )

    def _require_context(self) -> None:
        for index, message in enumerate(self._messages):
            role, content = message["role"], _content(message).strip()
            # A short text may be there by chance, and a template may escape or reword a long one.
            if role == "assistant" or (content in self._text and role != "tool"):
                continue
            if _MARKER.format(index) not in self._render(self._marked(system=True)):
                raise TemplateError(f"the chat template leaves out message {index + 1} ({role})")
        if self._tools and self._text == self._without_tools():
            raise TemplateError("the chat template leaves out the row's tools")

    def _without_tools(self) -> str | None:
        try:
            return self._template.render(self._messages, None, options=self._options)
        except TemplateError:
            return None

    def _bounds(self, index: int, previous_end: int) -> tuple[int, int]:
        """Where generation would begin, and a place no later than the next message's words."""
        text, messages = self._text, self._messages
        self._prompt = prompt = self._render(messages[:index], prompt=True)
        start = len(prompt) if text.startswith(prompt) else self._start(index, previous_end)
        header = self._probes.header  # which some generation prompts lack after a tool's result
        if not prompt.endswith(header) and text.startswith(header, start):
            start += len(header)
        if index == self._last:
            return start, len(text)
        through = self._render(messages[: index + 1])
        if text.startswith(through) and self._probes.stop.search(through, start):
            return start, len(through)
        return start, next((at for n, at in self._positions.items() if n > index), len(text))

    def _start(self, index: int, previous_end: int) -> int:
        """The generation prompt is no prefix, so it is compared from the message before on."""
        anchor = max((n for n in self._positions if n < index), default=None)
        if anchor is None:
            raise TemplateError(f"the chat template leaves out what precedes message {index + 1}")
        prompt = self._render(self._marked()[:index], prompt=True)
        rest, at = prompt.rpartition(_MARKER.format(anchor))[2], self._positions[anchor]
        shared = os.path.commonprefix([rest, self._text[at : at + len(rest)]])
        # `<think>` and `</think>` share a first character, but no token.
        return max(at + len(shared.removesuffix("<") if shared != rest else shared), previous_end)

    def _marked(self, *, system: bool = False) -> list[Row]:
        """With a numbered marker after each answer's words, and among those of other messages."""
        marked = []
        for index, message in enumerate(self._messages):
            content, role = _content(message), message["role"]
            if "tool_calls" in message or (role == "system" and not system):
                marked.append(message)
                continue
            at = len(content.rstrip())
            if role != "assistant" and (within := _WITHIN.search(content)):
                at = within.end()
            marked.append(
                {**message, "content": content[:at] + _MARKER.format(index) + content[at:]}
            )
        return marked

    @cached_property
    def _positions(self) -> dict[int, int]:
        """Where each message's marker would be in the text."""
        parts = _ANY_MARKER.split(self._render(self._marked()))
        if "".join(parts[::2]) != self._text:
            raise TemplateError("the chat template's markup depends on the words of the messages")
        positions, at = {}, 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            positions[int(number)] = at = at + len(before)
        return dict(sorted(positions.items()))

    def _find_content(self, index: int, start: int, limit: int) -> tuple[int, str]:
        """Where the answer's own words end, and any reasoning of it that the template left out."""
        message, text = self._messages[index], self._text
        reasoning = message.get("reasoning_content", "").strip()
        content, lost, said = _content(message).strip(), [], start
        if reasoning and (found := text.find(reasoning, start, limit)) >= 0:
            said = found + len(reasoning)
        elif reasoning:
            lost.append(reasoning)
        if text.find(content, said, limit) < 0 and _END_THINK in content:
            inline, _, content = (part.strip() for part in content.rpartition(_END_THINK))
            if text.find(inline := inline.removeprefix(_THINK).strip(), start, limit) < 0:
                lost.append(inline)
        if calls := message.get("tool_calls"):
            for name in (function_name(call) or "" for call in calls):
                if (said := text.find(name, said, limit)) < 0:
                    raise TemplateError(
                        f"the chat template leaves out a tool call in message {index + 1}"
                    )
                said += len(name)
        elif (found := text.find(content, said, limit)) >= 0:
            said = found + len(content)
        else:
            said = self._reworded(index, content, start)
        return said, "\n".join(lost)

    def _reworded(self, index: int, content: str, start: int) -> int:
        """A template may escape an answer or change its spacing, but not take words from it."""
        if index not in self._positions:
            raise TemplateError(f"the chat template leaves out message {index + 1} (assistant)")
        shown = self._text[start : self._positions[index]].casefold()
        if not all(word in shown for word in _WORD.findall(content.casefold())):
            raise TemplateError(f"the chat template leaves out part of message {index + 1}")
        return self._positions[index]

    def _drops_text_beside_call(self, message: Row) -> bool:
        if "tool_calls" not in message:
            return False
        return _content(message).rpartition(_END_THINK)[2].strip() not in self._text

    def _put_back(self, reasoning: str, start: int, previous_end: int) -> tuple[int, int]:
        """DeepSeek's templates drop all reasoning, but the model writes it before each answer."""
        prompt = self._render(self._messages[:-1], prompt=True, **_THINKING_ON)
        opened = prompt.rstrip().endswith(_THINK)
        thinks = opened or (_END_THINK in self._template.source and _THINK not in prompt[start:])
        if not thinks or not prompt.startswith(self._text[:previous_end]):
            raise TemplateError(
                f"the chat template leaves out the reasoning of message {self._last + 1}"
            )
        opening = "" if opened else f"{_THINK}\n"
        closing = f"\n{_END_THINK}\n\n" if (prompt + opening).endswith("\n") else _END_THINK
        answer = self._text[start:].removeprefix(_END_THINK).lstrip()
        thought = prompt + opening + reasoning + closing
        self._text = thought + answer
        return len(prompt), len(thought)

    def _end(self, index: int, start: int, said: int, limit: int) -> tuple[int, bool]:
        """Also whether generation would stop there. A stop token typed earlier does not count."""
        text, probes = self._text, self._probes
        if stop := probes.stop.search(text, said, limit):
            return stop.end(), True
        if any(typed.end() == said for typed in probes.stop.finditer(text, start, said)):
            return said, True
        calls = "tool_calls" in self._messages[index]
        if index == self._last:
            closing = probes.stop_after_call if calls else probes.stop_after_answer
            self._text += closing
            return len(self._text), bool(closing)
        said = said if calls else self._positions.get(index, said)
        if token := probes.earlier_end.search(text, said, limit):
            return token.end(), True
        return said, self._messages[index + 1]["role"] == "assistant"

    def _without_generation_prompt(self, end: int) -> str:
        """Some templates append one whether they are asked to or not."""
        tail = self._text[end:].strip()
        return self._text[:end] if tail and self._prompt.rstrip().endswith(tail) else self._text
