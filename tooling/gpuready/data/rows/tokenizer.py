"""The model's tokenizer once a trainer has added its tokens."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from gpuready.base import textfile
from gpuready.data.rows.faults import Fault
from gpuready.model.errors import NoTemplate
from gpuready.model.template import ChatTemplate
from gpuready.model.tokenizer import Tokenizer


class RowTokenizer:
    def __init__(
        self, model: Tokenizer, special: Mapping[str, str] | None = None, added: Iterable[str] = ()
    ):
        """`special` replaces tokens by role, such as eos_token."""
        self.model = self.changed = model
        if tokens := [*filter(None, [*(special or {}).values(), *added])]:
            self.changed = Tokenizer(model.folder, special_tokens=tokens)
            self.changed.special.update(special or {})
        self.special = self.changed.special
        self.eos, self.bos_id = self.special.get("eos_token", ""), self.changed.id_of("bos_token")

    def decode(self, ids: Sequence[int]) -> str:
        return self.changed.decode(list(ids))

    @property
    def stop_ids(self) -> frozenset[int]:
        return self.changed.stop_ids

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The tokens that can end a turn."""
        return self.stop_ids | self.changed.control_tokens.keys()

    @cached_property
    def fingerprint(self) -> object:
        model = self.model
        for_tools = None if model.template_problem else model.template.tool_source
        return model.fingerprint, for_tools, model.opening_ids

    def own_template(self) -> ChatTemplate | None:
        try:
            return self.changed.template
        except NoTemplate:
            return None

    def template(self, source: str | Path) -> ChatTemplate:
        try:
            if isinstance(source, Path):
                source = textfile.read_text(source, only_utf8=True)
        except textfile.NotText as error:
            raise Fault("model.no-template", error.message, error.remedy) from None
        return ChatTemplate(source, self.special)
