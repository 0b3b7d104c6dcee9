"""What axolotl's dataset types share: their settings, their templates and the length rule."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from gpuready.data.rows.faults import QUIETLY_DROPPED, Effect, Fault
from gpuready.data.rows.format import Example, RowFormat, Tokens
from gpuready.plan.run_plan import Setting
from gpuready.trainers.config_file import ConfigFile

if TYPE_CHECKING:
    from gpuready.model.template import ChatTemplate
    from gpuready.trainers.source import Source

T = TypeVar("T")

OWN_TEMPLATE, FALLBACK = "tokenizer_default", "tokenizer_default_fallback_"
TEMPLATES_FOLDER = "axolotl/utils/chat_templates/templates"


class Entry:
    """One item of `datasets`, `test_datasets` or `pretraining_dataset`."""

    def __init__(self, file: ConfigFile, key: str, installed: Source | None):
        self.file, self.key, self.installed = file, key, installed
        self.values: dict[str, Any] = file[key] if isinstance(file[key], dict) else {}
        self.is_eval = key.startswith("test_datasets")
        self.accepted: set[str] | None = None  # if axolotl discards its other keys

    def get(self, name: str, kind: Any, default: T) -> Setting[T]:
        key = f"{self.key}.{name}"
        if self.accepted is not None and name.partition(".")[0] not in self.accepted:
            return self.file.setting(key, default)
        return self.file.get(key, kind, default)

    def name(self, name: str, default: str) -> Setting[str]:
        return self.get(name, str, default)

    def template_choices(self) -> list[tuple[Setting[str | None], Setting[str | None]]]:
        """`chat_template` with `chat_template_jinja`: the dataset's, then the whole run's."""
        names = ("chat_template", "chat_template_jinja")
        own = tuple(self.get(name, str, None) for name in names)
        shared = tuple(self.file.get(name, str, None) for name in names)
        return [(own[0], own[1]), (shared[0], shared[1])]


class AxolotlFormat(RowFormat):
    template: ChatTemplate

    def __init__(self, entry: Entry):
        file = entry.file
        self.entry = entry
        self.typed_on_purpose = file.get("tokens", list[str], []).value
        self.on_inputs = file.flag("train_on_inputs").value
        strategies = Literal["drop", "truncate", "raise"]
        self.excess = file.get("excess_length_strategy", strategies, "drop").value
        self._shortest = file.get("min_sample_len", int, 0).value or 2
        self._packed = file.flag("sample_packing").value
        if entry.is_eval:
            self._packed = file.flag("eval_sample_packing", self._packed).value
        self._eval_limit = file.get("eval_sequence_len", int, 0).value * entry.is_eval

    def fit(self, tokens: Tokens, *faults: Fault) -> list[Example]:
        example, limit = Example([tokens], list(faults)), self._eval_limit or self.limit
        if len(tokens.ids) < self._shortest:
            example.faults.append(QUIETLY_DROPPED)
        elif len(tokens.ids) > limit and self.excess == "truncate":
            example.cut(limit)
            lost = Effect.DROPS if self._packed else Effect.SPOILS
            example.too_long(Effect.CUTS if tokens.trained else lost)
        elif len(tokens.ids) > limit:
            example.too_long(Effect.STOPS if self.excess == "raise" else Effect.DROPS)
        return [example]

    def untrained(self, reason: str, fix: str, code: str = "data.bad-field") -> Fault:
        """Only when it packs does axolotl leave out a row with nothing to learn."""
        return Fault(code, reason, fix, effect=Effect.DROPS if self._packed else Effect.SPOILS)

    def load_chat_template(self) -> str:
        """The run's template becomes the tokenizer's, which a dataset then takes by default."""
        choices = self.entry.template_choices()
        own = self.tokenizer.own_template()
        found = (own, "the tokenizer's chat template") if own else None
        for choice, jinja in reversed(choices):
            name = choice.value or ("jinja" if jinja.value else OWN_TEMPLATE)
            if name == "jinja" and jinja.value:
                is_file = os.path.isfile(jinja.value)  # which, unlike pathlib, takes any text
                source = self.entry.file.resolve(jinja.value) if is_file else jinja.value
                if not is_file and "{" not in jinja.value:
                    reason = f"{jinja.key} is neither a template nor a file: {jinja.value:.80}"
                    raise Fault("model.no-template", reason, "correct the path", jinja.where)
                found, self.stands_in = (self.tokenizer.template(source), jinja.key), False
            elif name != OWN_TEMPLATE and not (found and name.startswith(FALLBACK)):
                found = self._named_template(name.removeprefix(FALLBACK))
        if not self.stands_in:
            self.approximate = self._unlike_tokenizer()
        if self.entry.file.flag("tokenizer_use_mistral_common").value:
            self.approximate = "tokenizer_use_mistral_common renders without a chat template"
            found, self.stands_in = (self.tokenizer.stand_in_template(), "mistral-common"), True
        if not found:
            setting = choices[-1][0]
            reason = "the tokenizer has no chat template, and chat_template names none"
            fix = "use the model's instruct variant, or set chat_template: chatml"
            raise Fault("model.no-template", reason, fix, setting.where)
        self.template = found[0]
        return found[1]

    def _named_template(self, name: str) -> tuple[ChatTemplate, str]:
        installed, title = self.entry.installed, f"axolotl's {name} template"
        path = installed and installed.file(f"{TEMPLATES_FOLDER}/{name}.jinja")
        self.stands_in = not path
        if not path:
            self.approximate = f"{title} is not installed here, so another stands in"
        return self.tokenizer.template(path) if path else self.tokenizer.stand_in_template(), title

    def _unlike_tokenizer(self) -> str | None:
        overridden = self.entry.file["added_tokens_overrides"]
        return "added_tokens_overrides is not applied exactly" if overridden else None
