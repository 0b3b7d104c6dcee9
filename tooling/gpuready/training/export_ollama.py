"""An Ollama Modelfile that prompts the model as it was trained.

Ollama's templates are Go's. Ours is built from the text that the model's Jinja template puts
around each kind of message, and is kept only if it gives the same text for a longer chat.
"""

from __future__ import annotations

import json
import re
from typing import NamedTuple

from gpuready.model.template import ChatTemplate, TemplateError
from gpuready.model.tokenizer import Tokenizer

MODELFILE = "Modelfile"
_MESSAGE = "@@{}@@"
_ANY_MESSAGE = re.compile(_MESSAGE.format(r"\d+"))
_TEMPLATE = """\
TEMPLATE \"\"\"{{- $last := "" }}
{{- if .System }}{{ %(before_system)s }}{{ .System }}{{ %(after_system)s }}
{{- else }}{{ %(opening)s }}{{ end }}
{{- range .Messages }}
{{- if eq .Role "user" }}{{ if $last }}{{ %(before_user)s }}{{ end }}
{{- .Content }}{{ $last = .Role }}
{{- else if eq .Role "assistant" }}{{ %(before_answer)s }}
{{- .Content }}{{ $last = .Role }}
{{- end }}
{{- end }}
{{- if eq $last "user" }}{{ %(generation_prompt)s }}{{ end }}\"\"\""""


class Markup(NamedTuple):
    before_system: str
    after_system: str  # up to the first user message
    opening: str  # before the first user message, where there is no system message
    before_answer: str
    before_user: str
    generation_prompt: str


def modelfile(gguf: str, tokenizer: Tokenizer, context: int | None = None) -> str | None:
    """`gguf` is the file's path from the Modelfile's folder. None if the template is irregular."""
    lines = [f"FROM {gguf}"]
    if not tokenizer.template_problem:
        if (markup := _markup(tokenizer)) is None:
            return None  # without one, Ollama would guess a template
        quoted = {k: json.dumps(v, ensure_ascii=False) for k, v in markup._asdict().items()}
        lines.append(_TEMPLATE % quoted)
    if context:
        lines.append(f"PARAMETER num_ctx {context}")
    stops = map(tokenizer.backend.id_to_token, sorted(tokenizer.stop_ids))
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and _is_quotable(stop)]
    lines.append("PARAMETER repeat_penalty 1")  # a penalty spoils JSON, code and other formats
    return "\n".join(lines) + "\n"


def _is_quotable(text: str) -> bool:
    return text.isprintable() and '"' not in text


def _markup(tokenizer: Tokenizer) -> Markup | None:
    template = tokenizer.template
    plain = _around_messages(template, 3, system=False)
    if not plain:
        return None
    opening, before_answer, before_user, generation_prompt = plain
    system = _around_messages(template, 1, system=True)
    # Where the template has no place for a system message, it leads the user's first.
    first = system[:2] if system else [opening, "\n\n"]
    for turns in (1, 5):
        rest = [before_answer, before_user] * (turns // 2) + [generation_prompt]
        if _around_messages(template, turns, system=False) != [opening, *rest]:
            return None
        if system and _around_messages(template, turns, system=True) != [*first, *rest]:
            return None
    # Ollama adds this token itself, where the tokenizer does.
    bos = tokenizer.decode(tokenizer.encode("", add_special_tokens=True)[:1])
    bos = bos if bos == tokenizer.special.get("bos_token") else ""
    starts = first[0].removeprefix(bos), first[1], opening.removeprefix(bos)
    return Markup(*starts, before_answer, before_user, generation_prompt)


def _around_messages(template: ChatTemplate, turns: int, *, system: bool) -> list[str] | None:
    """The text before, between and after them. None unless each is there, once and in order."""
    roles = ["system"] * system + [("user", "assistant")[turn % 2] for turn in range(turns)]
    messages = [{"role": role, "content": _MESSAGE.format(n)} for n, role in enumerate(roles)]
    try:
        text = template.render(messages, add_generation_prompt=True)
    except TemplateError:
        return None
    whole = _ANY_MESSAGE.findall(text) == [message["content"] for message in messages]
    return _ANY_MESSAGE.split(text) if whole else None
