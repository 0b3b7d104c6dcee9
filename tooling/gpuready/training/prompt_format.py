"""How a model is prompted: its chat template, its end token and the tokens that training added."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from gpuready.base.errors import UserError
from gpuready.model.template import ChatTemplate, TemplateError
from gpuready.model.tokenizer import Tokenizer

CONTENT = "{{content}}"


class Token(msgspec.Struct, frozen=True):
    id: int
    content: str
    special: bool = True


@dataclass(frozen=True)
class PromptFormat:
    template: str | None  # Jinja source
    eos_token: str | None
    tokens: tuple[Token, ...] = ()

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> PromptFormat:
        return cls(
            None if tokenizer.template_problem else tokenizer.template.source,
            tokenizer.special.get("eos_token"),
            tuple(Token(n, tokenizer.backend.id_to_token(n)) for n in tokenizer.trained_ids),
        )

    @classmethod
    def saved_in(cls, folder: Path, base: Tokenizer) -> PromptFormat:
        """Of the tokenizer that a trainer saved, which began as `base`."""
        saved = Tokenizer(folder)
        added = sorted(saved.backend.get_added_tokens_decoder().items())
        tokens = tuple(
            Token(number, token.content, token.special)
            for number, token in added
            if base.backend.token_to_id(token.content) != number
        )
        found = replace(cls.of(saved), tokens=tokens)
        bos = saved.special.get("bos_token")
        return found if bos == base.special.get("bos_token") else found.given(bos_token=bos or "")

    def require_ids_in(self, tokenizer: Tokenizer) -> None:
        for token in self.tokens:
            if (number := tokenizer.backend.token_to_id(token.content)) != token.id:
                raise UserError(
                    f"this adapter was trained with {token.content} as token {token.id}, and this"
                    f" base model's tokenizer makes it {number}",
                    "name the model that it was trained on with --model",
                )

    def given(self, **variables: Any) -> PromptFormat:
        """With these values fixed in the template, so that no server need be told of them."""
        fixed = "".join(f"{{% set {name} = {value!r} %}}" for name, value in variables.items())
        return replace(self, template=self.template and fixed + self.template)

    def render(self, base: Tokenizer, *roles: str, prompt: bool = True) -> str | None:
        """A chat with these turns. None if the template refuses it."""
        special = base.special | {"eos_token": self.eos_token or ""}
        messages = [{"role": role, "content": f"@{n}@"} for n, role in enumerate(roles)]
        try:
            template = ChatTemplate(self.template or "", special)
            return template.render(messages, add_generation_prompt=prompt)
        except TemplateError:
            return None

    def stopping_after_answers(self, base: Tokenizer) -> PromptFormat:
        """Other trainers let a template end answers with a token at which nothing would stop."""
        after = (self.render(base, "user", "assistant", prompt=False) or "").partition("@1@")[2]
        control = [*base.control_tokens.values(), *(token.content for token in self.tokens)]
        end = max(filter(after.lstrip().startswith, control), key=len, default=self.eos_token)
        if end == self.eos_token or base.backend.token_to_id(end) in base.stop_ids:
            return self
        uses_eos = "eos_token" in (self.template or "")
        return replace(self.given(eos_token=self.eos_token) if uses_eos else self, eos_token=end)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A prompt format that is not written in Jinja: the text around each message's CONTENT."""

    prefix: str
    system: str
    user: str  # with all that comes before the answer
    assistant: str
    default_system: str = ""
    system_in_user: bool = False
    ending: str = ""  # after the last answer

    @property
    def jinja(self) -> str:
        def filled(text: str, content: str = "message.content") -> str:
            parts = text.split(CONTENT)
            return f" + {content} + ".join(json.dumps(part, ensure_ascii=False) for part in parts)

        first = '(lead if loop.first else "") + ' if self.system_in_user else ""
        return "".join(
            (
                '{% set has_system = messages[0].role == "system" %}',
                "{% set system = (messages[0].content if has_system else none)",
                f" or {filled(self.default_system)} %}}",
                f'{{% set lead = {filled(self.system, "system")} if system else "" %}}',
                f"{{{{ {filled(self.prefix)} }}}}",
                "" if self.system_in_user else "{{ lead }}",
                "{% for message in (messages[1:] if has_system else messages) %}",
                '{% if message.role == "user" %}',
                f"{{{{ {filled(self.user, f'{first}message.content')} }}}}",
                '{% elif message.role == "assistant" %}',
                f"{{{{ {filled(self.assistant)} }}}}",
                f"{{% if loop.last %}}{{{{ {filled(self.ending)} }}}}{{% endif %}}",
                '{% else %}{{ raise_exception("this format has no " + message.role + " turn") }}',
                "{% endif %}{% endfor %}",
            )
        )
