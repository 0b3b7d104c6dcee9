"""A model's own tokenizer.json, with its special tokens and its chat template."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from gpuready.base import textfile
from gpuready.base.commands import short_path
from gpuready.base.files import fingerprint, hash_file
from gpuready.base.suggestions import suggest
from gpuready.model.errors import Damaged, ModelError, NoFastTokenizer, NoTemplate, UnknownEndToken
from gpuready.model.named_templates import NAMED_TEMPLATES
from gpuready.model.template import ChatTemplate
from gpuready.model.weights import read_json
from gpuready.project import Project
from gpuready.recipe.schema import Model

TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


class Tokenizer:
    def __init__(
        self,
        folder: Path,
        template: Path | str | None = None,
        eos_token: str | None = None,
        special_tokens: Sequence[str] = (),
    ):
        """`template` is a Jinja file or one of NAMED_TEMPLATES, in place of the model's own."""
        self.folder = folder
        self._given_template = template
        self._settings = read_json(folder / "tokenizer_config.json")
        self.backend = _load_backend(folder / "tokenizer.json")
        known = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        self.new_tokens = [text for text in dict.fromkeys(special_tokens) if text not in known]
        self.backend.add_special_tokens(self.new_tokens)
        # Of all the tokens asked for, new or not: their rows of the embedding are trained.
        self.trained_ids: list[int] = sorted({*map(self.backend.token_to_id, special_tokens)})
        named = {**read_json(folder / "special_tokens_map.json"), **self._settings}
        # By role, as templates know them: bos_token, eos_token, pad_token and so on.
        self.special: dict[str, str] = {
            role: text
            for role, token in named.items()
            if role.endswith("_token") and isinstance(text := _content(token), str)
        }
        self.own_eos_token = self.special.get("eos_token")
        if eos_token and self.backend.token_to_id(eos_token) is None:
            raise UnknownEndToken(
                f"the end token {eos_token} is not one token of this tokenizer",
                suggest(eos_token, list(self.control_tokens.values())),
            )
        if not eos_token and isinstance(template, str):
            usual = NAMED_TEMPLATES[template].end_token
            eos_token = None if self.backend.token_to_id(usual) is None else usual
        if eos_token:
            self.special["eos_token"] = eos_token

    @classmethod
    def of_recipe(cls, project: Project, folder: Path, model: Model | None = None) -> Tokenizer:
        """With the chat template and the tokens of that section, or the project's own."""
        model = model or project.require_recipe().model
        name = model.chat_template
        if name and (name.lower() not in NAMED_TEMPLATES or project.resolve(name).is_file()):
            return cls(folder, project.resolve(name), model.eos_token, model.special_tokens)
        return cls(folder, name and name.lower(), model.eos_token, model.special_tokens)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        ids: list[int] = self.backend.encode(text, add_special_tokens=add_special_tokens).ids
        return ids

    def decode(self, ids: list[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self.backend.decode(ids, skip_special_tokens=skip_special_tokens)
        return text

    def id_of(self, role: str) -> int | None:
        return self.backend.token_to_id(self.special[role]) if role in self.special else None

    @cached_property
    def largest_id(self) -> int:
        return int(max(self.backend.get_vocab(with_added_tokens=True).values()))

    @cached_property
    def control_tokens(self) -> dict[int, str]:
        added = self.backend.get_added_tokens_decoder()
        return {
            number: token.content
            for number, token in added.items()
            if token.special or token.content in self.special.values()
        }

    @cached_property
    def opening_ids(self) -> list[int]:
        """What the tokenizer puts before plain text: a beginning-of-sequence token, or nothing."""
        bos = self.id_of("bos_token")
        added = self.encode("a", add_special_tokens=True)[:1] == [bos]
        return [bos] if bos is not None and (added or self._settings.get("add_bos_token")) else []

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens at which generation ends."""
        return self._stop_ids(self.special.get("eos_token"))

    def ends_turns_with(self, token: int) -> bool:
        """Whether the model came with a chat template, and stops at this token by itself."""
        return bool(self._own_sources()) and token in self._stop_ids(self.own_eos_token)

    def _stop_ids(self, eos_token: str | None) -> frozenset[int]:
        ids = {eos_token and self.backend.token_to_id(eos_token)}
        for name in ("generation_config.json", "config.json"):
            listed = read_json(self.folder / name).get("eos_token_id")
            ids.update(listed if isinstance(listed, list) else [listed])
        return frozenset(number for number in ids if isinstance(number, int))

    @cached_property
    def template(self) -> ChatTemplate:
        given = self._given_template
        if given is not None:
            return ChatTemplate(self._given_source(given), self.special)
        sources = self._own_sources()
        if not sources.get("default", "").strip():
            raise NoTemplate(
                "the tokenizer has no chat template, so conversations cannot become text",
                "use the model's instruct variant, or set model.chat_template to chatml",
            )
        return ChatTemplate(sources["default"], self.special, sources.get("tool_use"))

    @cached_property
    def template_problem(self) -> ModelError | None:
        """Why chats cannot be rendered, if they cannot. Plain text needs no template."""
        try:
            self.template  # noqa: B018
        except ModelError as error:
            return error
        return None

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever a conversation's tokens or labels could. Checkpoints store it."""
        vocabulary = hash_file(self.folder / "tokenizer.json")
        source = None if self.template_problem else self.template.source
        added = [self.new_tokens, self.trained_ids] if self.trained_ids else []
        return fingerprint(vocabulary, self.special, sorted(self.stop_ids), source, *added)

    def _given_source(self, given: Path | str) -> str:
        if isinstance(given, str):
            if "eos_token" not in self.special:
                raise NoTemplate("the tokenizer has no end token", "set model.eos_token")
            with_bos = bool(self.opening_ids)
            return NAMED_TEMPLATES[given].source(self.special["eos_token"], with_bos=with_bos)
        if not given.is_file():
            raise NoTemplate(
                f"there is no chat template at {short_path(given)}",
                f"set model.chat_template to a Jinja file, or one of {', '.join(NAMED_TEMPLATES)}",
            )
        return _read_template(given)

    def _own_sources(self) -> dict[str, str]:
        files = {name: self.folder / file for name, file in TEMPLATE_FILES.items()}
        if files["default"].exists():
            return {name: _read_template(path) for name, path in files.items() if path.exists()}
        source = self._settings.get("chat_template")
        source = source or read_json(self.folder / "chat_template.json").get("chat_template")
        if isinstance(source, list):
            source = {i.get("name"): i.get("template") for i in source if isinstance(i, dict)}
        named = source if isinstance(source, dict) else {"default": source}
        return {name: text for name, text in named.items() if isinstance(text, str)}


def _read_template(path: Path) -> str:
    try:
        return textfile.read_text(path)
    except textfile.NotText as error:
        raise Damaged(error.message, error.remedy) from None


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _load_backend(path: Path) -> Any:
    if not path.exists():
        raise NoFastTokenizer(
            f"{short_path(path)} is missing",
            "write it with transformers: AutoTokenizer.from_pretrained(...).save_pretrained(...)",
        )
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise Damaged(f"{short_path(path)} cannot be read: {error}") from error
    backend.no_truncation()
    backend.no_padding()
    return backend
