"""The prompt format of an adapter that another trainer made.

Each trainer saves its tokenizer beside the adapter, but only TRL always trains with that
tokenizer's chat template. axolotl follows each dataset's `type`, and LLaMA-Factory its `template`.
"""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from gpuready.base.errors import UserError
from gpuready.machine.environment import Environment
from gpuready.machine.target import choose_target
from gpuready.model.tokenizer import Tokenizer
from gpuready.project import Project
from gpuready.recipe import document
from gpuready.recipe.library_keys import TITLES
from gpuready.trainers import recognise
from gpuready.trainers.llamafactory.rows import registered_templates
from gpuready.trainers.source import Source
from gpuready.training.llamafactory_templates import Slots, from_arguments
from gpuready.training.prompt_format import CONTENT, Layout, PromptFormat

# In the model card, or in the class name of the pickled arguments. The first two build on TRL.
_SIGNS = {
    "llamafactory": rb"- llama-factory\n|cllamafactory\.",
    "axolotl": rb"Built with Axolotl|caxolotl\.",
    "trl": rb"- trl\n|ctrl\.trainer\.",
}
_CONFIG_IN_CARD = re.compile(r"See axolotl config.*?```yaml\n(.*?)\n```", re.DOTALL)
_ADD_TOKENS = (
    "tokens", "added_tokens_overrides", "tokenizer_config", "add_tokens", "add_special_tokens",
    "new_special_tokens_config",
)  # fmt: skip
_ALPACA = (
    "Below is an instruction that describes a task. Write a response that appropriately completes"
    " the request."
)
# In each Jinja template that LLaMA-Factory writes from one of its own.
_FROM_SLOTS = "{% set loop_messages = messages[1:] %}{% set system_message = messages[0]"
_CHATS = (("user",), ("system", "user"), ("user", "assistant", "user"))


class UnknownFormat(Exception):
    """With the reason, and a remedy other than --chat-template if there is one."""

    def __init__(self, reason: str, fix: str = ""):
        super().__init__(reason)
        self.fix = fix


def base_revision(project: Project) -> str | None:
    config, keys = project.other_config, getattr(recognise(project), "revision_keys", ())
    return next((str(config.value[key]) for key in keys if config and config.value.get(key)), None)


@dataclass(frozen=True)
class OtherRun:
    project: Project
    folder: Path  # the adapter's
    base: Tokenizer
    python: str | None

    @cached_property
    def saved(self) -> PromptFormat:
        """That of the tokenizer beside the adapter, or else the base model's."""
        if self._has_tokenizer:
            return PromptFormat.saved_in(self.folder, self.base)
        return PromptFormat.of(self.base)

    def prompt_format(self) -> PromptFormat:
        evidence = self._read("README.md") + self._read("training_args.bin")
        maker = next((name for name, sign in _SIGNS.items() if re.search(sign, evidence)), None)
        config, trainer = self.project.other_config, recognise(self.project).name
        if config and trainer in _SIGNS and maker in (None, trainer):
            return self._of_config(trainer, config.value)
        if card := _CONFIG_IN_CARD.search(evidence.decode(errors="replace")):
            with contextlib.suppress(document.Unreadable):
                if isinstance(values := document.parse(card[1]).value, dict):
                    return self._of_config("axolotl", values)
        is_trained = {"trl": True, "llamafactory": self._is_llamafactorys, None: self._is_replaced}
        if self._has_tokenizer and is_trained.get(maker):
            return self.saved
        fix = f"name the {TITLES[maker] if maker else 'trainer'} config that made it with --config"
        if self._has_tokenizer:
            raise UnknownFormat("its trainer need not have used the template that it saved", fix)
        raise UnknownFormat("its folder holds no tokenizer and no record of its run", fix)

    @property
    def _has_tokenizer(self) -> bool:
        return (self.folder / "tokenizer.json").is_file()

    @property
    def _is_replaced(self) -> bool:
        """A trainer that puts another template on the tokenizer also trains with it."""
        templates = (self.saved.template, PromptFormat.of(self.base).template)
        return len({(template or "").strip() for template in templates}) > 1

    @property
    def _is_llamafactorys(self) -> bool:
        return self._is_replaced and _FROM_SLOTS in (self.saved.template or "")

    def _read(self, name: str) -> bytes:
        return file.read_bytes() if (file := self.folder / name).is_file() else b""

    def _of_config(self, trainer: str, values: dict[str, Any]) -> PromptFormat:
        if not self._has_tokenizer and (key := next(filter(values.get, _ADD_TOKENS), None)):
            raise UserError(
                f"{key} changed this adapter's tokenizer, and its folder has no tokenizer.json",
                f"copy all that {TITLES[trainer]} saved beside the adapter",
            )
        read = {"trl": self._trl, "axolotl": self._axolotl, "llamafactory": self._llamafactory}
        return read[trainer](values)

    def _installed(self, trainer: str) -> Source | None:
        environment = Environment(choose_target(self.project, self.python).interpreter)
        package = environment.packages.get(trainer)
        return Source(environment, package) if package else None

    def _not_installed(self, trainer: str, name: str) -> UnknownFormat:
        return UnknownFormat(
            f"it is {TITLES[trainer]}'s template {name}, which this Python does not have",
            "name the Python that trained it with --python",
        )

    def _trl(self, values: dict[str, Any]) -> PromptFormat:
        if self._has_tokenizer:
            return self.saved
        found = replace(self.saved, eos_token=values.get("eos_token") or self.saved.eos_token)
        if not (path := values.get("chat_template_path")):
            return found
        if not os.path.isfile(path):
            raise UnknownFormat(f"it came from {path}, which is not a file here")
        return replace(found, template=Path(path).read_text(encoding="utf-8"))

    def _axolotl(self, values: dict[str, Any]) -> PromptFormat:
        found = self.saved
        if not self._has_tokenizer:
            eos = (values.get("special_tokens") or {}).get("eos_token")
            found = self._axolotl_template(values, replace(found, eos_token=eos or found.eos_token))
        formats = set()
        for dataset in values.get("datasets") or ():
            kind = dataset.get("type") if isinstance(dataset, dict) else None
            if kind in ("alpaca", "alpaca_instruct", "alpaca:instruct"):
                layout = Layout(
                    prefix=self.base.decode(self.base.opening_ids),
                    system=f"{CONTENT}\n\n",
                    user=f"### Instruction:\n{CONTENT}\n\n### Response:\n",
                    assistant=CONTENT + (found.eos_token or ""),
                    default_system=_ALPACA,
                )
                formats.add(replace(found, template=layout.jinja))
            elif str(kind).startswith("chat_template"):
                chat = self._axolotl_template(dataset, found)
                formats.add(chat.given(**values.get("chat_template_kwargs") or {}))
            elif kind not in (None, "completion"):
                raise UnknownFormat(f"axolotl's dataset type {kind!s:.60} has a format of its own")
        if len(formats) > 1:
            raise UnknownFormat("its datasets have different formats")
        return formats.pop() if formats else found

    def _axolotl_template(self, section: dict[str, Any], found: PromptFormat) -> PromptFormat:
        """`section` is the whole config, or one of its datasets."""
        jinja = section.get("chat_template_jinja")
        name = str(section.get("chat_template") or ("jinja" if jinja else "tokenizer_default"))
        if name == "jinja" and "{" in str(jinja):
            return replace(found, template=jinja)
        if name == "jinja" and not os.path.isfile(str(jinja)):
            raise UnknownFormat(f"it came from {jinja}, which is not a file here")
        if name == "jinja":
            return replace(found, template=Path(str(jinja)).read_text(encoding="utf-8"))
        if name == "tokenizer_default" or (name.startswith("tokenizer_default") and found.template):
            return found
        name, source = name.removeprefix("tokenizer_default_fallback_"), self._installed("axolotl")
        file = source and source.file(f"axolotl/utils/chat_templates/templates/{name}.jinja")
        if not file:
            raise self._not_installed("axolotl", name)
        return replace(found, template=file.read_text(encoding="utf-8"))

    def _llamafactory(self, values: dict[str, Any]) -> PromptFormat:
        if "train_dataset" in values:
            raise UnknownFormat("LLaMA-Factory's v1 has templates that gpuready cannot read")
        if not (name := values.get("template")) or values.get("stage") == "pt":
            return self.saved
        source, thinks = self._installed("llamafactory"), values.get("enable_thinking", True)
        if not (arguments := registered_templates(source).get(name) if source else None):
            if self._is_llamafactorys and thinks:
                return self.saved
            raise self._not_installed("llamafactory", name)
        template = from_arguments(arguments)
        if template is None or "{{idx}}" in str(template.user):
            raise UnknownFormat(f"gpuready cannot read LLaMA-Factory's template {name}")
        eos = template.stop_words[0] if template.replace_eos else self.saved.eos_token or ""
        special = self.base.special | {"eos_token": eos}

        def text(slots: Slots) -> str:
            return "".join(
                slot if isinstance(slot, str)
                else slot["token"] if isinstance(slot, dict)
                else special.get(next(iter(slot)), "")
                for slot in slots
            )  # fmt: skip

        default = values.get("default_system")
        thought = template.empty_thought if template.reasons and not thinks else ""
        layout = Layout(
            prefix=text(template.prefix),
            system=text(template.system),
            user=text(template.user) + thought,
            assistant=text(template.assistant),
            default_system=template.default_system if default is None else default,
            system_in_user=template.system_in_user,
            ending=eos if template.efficient_eos else "",
        )
        saved = replace(self.saved, eos_token=eos)
        trained = replace(saved, template=layout.jinja)
        # Where the two agree, the tokenizer's is better: it also knows tools and images.
        agree = all(saved.render(self.base, *c) == trained.render(self.base, *c) for c in _CHATS)
        return saved if agree else trained
