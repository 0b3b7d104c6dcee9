"""The model's tokenizer once a trainer has added its tokens."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken

from gpuready.base import textfile
from gpuready.data.rows.faults import Fault
from gpuready.data.word_cache import CachingEncoder
from gpuready.model.errors import NoTemplate
from gpuready.model.named_templates import NAMED_TEMPLATES
from gpuready.model.template import ChatTemplate, Marked
from gpuready.model.tokenizer import Tokenizer


class Encoded(NamedTuple):
    ids: list[int]  # with no special token added
    ranges: list[tuple[int, int]]  # the tokens that overlap each span of the text


class RowTokenizer:
    def __init__(
        self, model: Tokenizer, special: Mapping[str, str] | None = None, added: Iterable[str] = ()
    ):
        """`special` replaces tokens by role, such as eos_token."""
        self.model, self.special = model, {**model.special, **(special or {})}
        self._changed = copy.copy(model)
        wanted = dict.fromkeys([*(special or {}).values(), *added])
        whole = {token.content for token in model.backend.get_added_tokens_decoder().values()}
        if split := [text for text in wanted if text and text not in whole]:
            self._changed.backend = copy.deepcopy(model.backend)
            self._changed.backend.add_tokens([AddedToken(t, normalized=False) for t in split])
        self.new_tokens = [text for text in split if model.backend.token_to_id(text) is None]
        self.eos = self.special.get("eos_token", "")
        self.eos_id = self.id_of(self.eos)
        self.bos_id = self.id_of(self.special.get("bos_token", ""))
        self.opening = [self.bos_id] if model.opening_ids and self.bos_id is not None else []
        ends = model.encode("a", add_special_tokens=True)[-1:] == [model.id_of("eos_token")]
        self.closing = [self.eos_id] if ends and self.eos_id is not None else []

    def id_of(self, token: str) -> int | None:
        number: int | None = self._changed.backend.token_to_id(token)
        return number

    def decode(self, ids: Sequence[int]) -> str:
        return self._changed.decode(list(ids))

    def with_special_tokens(self, ids: list[int]) -> list[int]:
        """As `tokenizer(text)` gives them."""
        return self.opening + ids + self.closing

    def ended(self, ids: list[int]) -> list[int]:
        return ids if self.eos_id is None or ids[-1:] == [self.eos_id] else [*ids, self.eos_id]

    @cached_property
    def added_ids(self) -> frozenset[int]:
        return frozenset(self._changed.backend.get_added_tokens_decoder())

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        return self.model.stop_ids | ({self.eos_id} if self.eos_id is not None else set())

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The tokens that can end a turn."""
        return self.stop_ids | self.model.control_tokens.keys()

    @cached_property
    def fingerprint(self) -> object:
        model = self.model
        for_tools = None if model.template_problem else model.template.tool_source
        return model.fingerprint, for_tools, self.opening, self.closing

    @cached_property
    def _encoder(self) -> CachingEncoder:
        return CachingEncoder(self._changed)

    def encode(self, texts: Sequence[str | Marked]) -> list[Encoded]:
        marked = [Marked(text, []) if isinstance(text, str) else text for text in texts]
        found = self._encoder.encode([one.text for one in marked], [one.spans for one in marked])
        return [Encoded(ids.tolist(), ranges) for ids, ranges in found]

    def own_template(self) -> ChatTemplate | None:
        try:
            own = self.model.template
        except NoTemplate:
            return None
        return ChatTemplate(own.source, self.special, own.tool_source)

    def template(self, source: str | Path) -> ChatTemplate:
        try:
            if isinstance(source, Path):
                source = textfile.read_text(source, only_utf8=True)
        except textfile.NotText as error:
            raise Fault("model.no-template", error.message, error.remedy) from None
        return ChatTemplate(source, self.special)

    def stand_in_template(self) -> ChatTemplate:
        """For lengths alone, where the trainer's template cannot be had."""
        chatml = NAMED_TEMPLATES["chatml"].source(self.eos, with_bos=bool(self.opening))
        return self.own_template() or self.template(chatml)
