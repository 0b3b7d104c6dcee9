"""Text in and text out. The engine itself speaks only token ids."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

from gpuready.base.errors import UserError
from gpuready.engine.record import Run
from gpuready.engine.runner import Engine, Option
from gpuready.model.errors import NoTemplate
from gpuready.model.template import ChatTemplate, TemplateError
from gpuready.model.tokenizer import Tokenizer


def encode_prompt(
    tokenizer: Tokenizer, prompt: str, *, raw: bool, system: str | None = None
) -> list[int]:
    if any("\ud800" <= character <= "\udfff" for character in prompt + (system or "")):
        raise UserError("the prompt is not valid UTF-8", "convert it, as with `iconv -t UTF-8`")
    if raw:
        ids = tokenizer.encode(prompt, add_special_tokens=True)
    else:
        try:
            template = tokenizer.template
        except NoTemplate as error:
            raise UserError("this model has no chat template", "add --raw") from error
        turn = [{"role": "user", "content": prompt}]
        text = template.render(turn, add_generation_prompt=True)
        ids = tokenizer.encode(text if system is None else _with_system(template, system, turn))
    if not ids:
        raise UserError("the tokenizer makes nothing of this prompt", "give some other text")
    return ids


def _with_system(template: ChatTemplate, system: str, turn: list[dict[str, str]]) -> str:
    def render(content: str) -> str:
        messages = [{"role": "system", "content": content}, *turn]
        return template.render(messages, add_generation_prompt=True)

    fix = "put that text at the start of --prompt"
    try:
        text, other = render(system), render(f"{system}.")
    except TemplateError as error:
        raise UserError(f"with --system, {error.message}", fix) from error
    if text == other:
        raise UserError("this model's chat template leaves out a system message", fix)
    return text


class TextStream:
    """Turns ids into text as they come, holding back a character that is still incomplete."""

    def __init__(self, tokenizer: Tokenizer, context: list[int], show: Callable[[str], None]):
        self._tokenizer, self._show = tokenizer, show
        # Decoders drop a space that starts the text, so they are shown what came before too.
        self._before = context
        self._pending: list[int] = []
        self.text = ""

    def add(self, token: int) -> None:
        if token not in self._tokenizer.stop_ids:
            self._pending.append(token)
            self.flush(complete_only=True)

    def flush(self, *, complete_only: bool = False) -> None:
        before = self._tokenizer.decode(self._before)
        piece = self._tokenizer.decode(self._before + self._pending)[len(before) :]
        if piece and not (complete_only and piece.endswith("\ufffd")):
            self._before, self._pending = self._pending, []
            self.text += piece
            self._show(piece)


def generate(
    engine: Engine,
    model: Path,
    tokenizer: Tokenizer,
    prompt_ids: list[int],
    options: Mapping[str, Option],
    show: Callable[[str], None],
) -> tuple[str, Run]:
    stream = TextStream(tokenizer, prompt_ids, show)
    options = {**options, "stop": sorted(tokenizer.stop_ids)}
    result = engine.run("generate", model, prompt_ids, options, on_token=stream.add)
    stream.flush()
    return stream.text, result.checked().run
