"""Rendering a conversation, and finding the answers in the text, for any chat template."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from gpuready.data.conversation import function_name
from gpuready.data.record import BadRow, Row
from gpuready.model.template import TemplateError
from gpuready.model.tokenizer import Tokenizer

_MARKER = "\ue000marker\ue000"


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # character ranges, each with its end-of-turn token
    stops: bool  # whether every answer has one


class Renderer:
    def __init__(self, tokenizer: Tokenizer):
        self._render = tokenizer.template.render
        texts = filter(None, map(tokenizer.backend.id_to_token, sorted(tokenizer.stop_ids)))
        self._stop = re.compile("|".join(map(re.escape, texts)) or "(?!)")

    def render(self, row: Row) -> Rendered:
        try:
            return self._locate(row["messages"], row.get("tools") or None)
        except TemplateError as error:
            raise BadRow(error.message, "data.template-error") from None

    def _locate(self, messages: list[Row], tools: list[Row] | None) -> Rendered:
        text = self._render(messages, tools)
        answers, stops = [], True
        for index, message in enumerate(messages):
            content = (message.get("content") or "").strip()
            if content not in text and _MARKER not in self._marked(messages, tools, index):
                raise TemplateError(
                    f"the chat template leaves out message {index + 1} ({message['role']})"
                )
            # OpenAI's files give a turn the weight 0 to keep it as context only.
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            start, end = self._turn(text, messages, tools, index)
            for call in message.get("tool_calls") or ():
                if text.find(function_name(call) or "", start, end) < 0:
                    raise TemplateError(
                        f"the chat template leaves out the tool call in message {index + 1}"
                    )
            # A stop token typed into the middle of the answer is not the one that ends it.
            found = text.find(content, start, end) if content else -1
            said = found + len(content) if found >= 0 else start
            stop = self._stop.search(text, said, end)
            answers.append((start, stop.end() if stop else end))
            stops &= bool(stop) or any(
                m.end() == said for m in self._stop.finditer(text, start, said)
            )
        if tools and (function_name(tools[0]) or "") not in text:
            raise TemplateError("the chat template leaves out the row's tools")
        return Rendered(text, answers, stops)

    def _turn(
        self, text: str, messages: list[Row], tools: list[Row] | None, index: int
    ) -> tuple[int, int]:
        """From where generation would begin to where the next turn does."""
        prompt = self._render(messages[:index], tools, add_generation_prompt=True)
        through = text if index == len(messages) - 1 else self._render(messages[: index + 1], tools)
        if text.startswith(prompt) and text.startswith(through):
            return len(prompt), len(through)
        # Some templates treat the last turn specially, so a shorter conversation is no prefix.
        # There, what changes when this message is replaced shows where it lies.
        before, _, after = self._marked(messages, tools, index).partition(_MARKER)
        start = len(prompt if text.startswith(prompt) else os.path.commonprefix([before, text]))
        end = len(text) - len(os.path.commonprefix([after[::-1], text[start:][::-1]]))
        stop = self._stop.search(text, end)
        closes_turn = stop and not text[end : stop.start()].strip()
        return start, stop.end() if stop and closes_turn else end

    def _marked(self, messages: list[Row], tools: list[Row] | None, index: int) -> str:
        marker = {**messages[index], "content": _MARKER}
        marker.pop("tool_calls", None)
        marker.pop("reasoning_content", None)
        return self._render([*messages[:index], marker, *messages[index + 1 :]], tools)
