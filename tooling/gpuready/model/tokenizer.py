"""A model's own tokenizer.json, with its special tokens and its chat template."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from gpuready.base.commands import short_path
from gpuready.base.files import fingerprint, hash_file
from gpuready.model.errors import Damaged, NoTemplate
from gpuready.model.template import ChatTemplate
from gpuready.model.weights import read_json


class Tokenizer:
    def __init__(self, folder: Path, template_file: Path | None = None):
        self._folder = folder
        self._template_file = template_file
        self._settings = read_json(folder / "tokenizer_config.json")
        self.backend = _load_backend(folder / "tokenizer.json")
        named = {**read_json(folder / "special_tokens_map.json"), **self._settings}
        # By role, as templates know them: bos_token, eos_token, pad_token and so on.
        self.special: dict[str, str] = {
            role: text
            for role, token in named.items()
            if role.endswith("_token") and isinstance(text := _content(token), str)
        }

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
    def stop_ids(self) -> frozenset[int]:
        """The tokens at which generation ends."""
        ids = {self.id_of("eos_token")}
        for name in ("generation_config.json", "config.json"):
            listed = read_json(self._folder / name).get("eos_token_id")
            ids.update(listed if isinstance(listed, list) else [listed])
        return frozenset(number for number in ids if isinstance(number, int))

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._template_source(), self.special)

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever a conversation's tokens or labels could."""
        vocabulary = hash_file(self._folder / "tokenizer.json")
        return fingerprint(vocabulary, self.special, sorted(self.stop_ids), self.template.source)

    def _template_source(self) -> str:
        if self._template_file and not self._template_file.is_file():
            missing = f"there is no chat template at {short_path(self._template_file)}"
            raise NoTemplate(missing, "correct model.chat_template")
        if (file := self._template_file or self._folder / "chat_template.jinja").exists():
            return file.read_text(encoding="utf-8-sig")
        source = self._settings.get("chat_template")
        source = source or read_json(self._folder / "chat_template.json").get("chat_template")
        if isinstance(source, list):
            source = {item["name"]: item["template"] for item in source}.get("default")
        if not isinstance(source, str) or not source.strip():
            raise NoTemplate(
                "the tokenizer has no chat template, so conversations cannot become text",
                "use the model's instruct variant, or name a Jinja file in model.chat_template",
            )
        return source


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _load_backend(path: Path) -> Any:
    if not path.exists():
        raise Damaged(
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
