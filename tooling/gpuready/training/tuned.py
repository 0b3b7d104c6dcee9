"""An adapter with the base model and the prompt format that it was trained with."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from gpuready.base.commands import short_path
from gpuready.base.console import say
from gpuready.base.errors import UserError
from gpuready.base.files import fingerprint, hash_file
from gpuready.model.errors import ModelError
from gpuready.model.files import ModelFiles, open_model
from gpuready.model.named_templates import NAMED_TEMPLATES
from gpuready.model.tokenizer import Tokenizer
from gpuready.project import Project
from gpuready.recipe.schema import Model
from gpuready.training.adapter import Adapter, sample_hash
from gpuready.training.other_trainers import OtherRun, UnknownFormat, base_revision
from gpuready.training.prompt_format import PromptFormat

_NAME_THE_BASE = "name the model that it was trained on with --model"
_CHOICES = f"base, recipe, {', '.join(NAMED_TEMPLATES)}, a Jinja file or a tokenizer's folder"


@dataclass(frozen=True)
class Tuned:
    adapter: Adapter | None  # None for the base model alone
    base: ModelFiles
    form: PromptFormat

    @property
    def token_ids(self) -> list[int]:
        """Those that the embedding must grow to hold."""
        rows = self.adapter.embedding_rows if self.adapter else 0
        return [token.id for token in self.form.tokens] + ([rows - 1] if rows else [])

    @property
    def identity(self) -> str:
        """Changes whenever what would be served does. The base's weights must be on this disk."""
        files = self.adapter.files if self.adapter else []
        settings = [self.base.config, Tokenizer(self.base.folder).fingerprint]
        return fingerprint(list(map(hash_file, files)), sample_hash(self.base), settings, self.form)


def open_tuned(
    project: Project,
    folder: Path | None,
    *,
    model: str | None = None,
    chat_template: str | None = None,
    python: str | None = None,
) -> Tuned:
    """`model` and `chat_template` are the user's flags, which outrank what the adapter says."""
    adapter = Adapter.checked(folder) if folder else None
    if adapter:
        base = _base_of(project, adapter, model)
    else:
        base = open_model(project, model or project.require_recipe().model.base_model)
    own = Tokenizer(base.folder)
    if chat_template:
        form = _chosen_format(project, adapter, own, chat_template)
    elif adapter:
        form = _trained_format(project, adapter, own, python, other_base=bool(model))
    elif project.recipe and (section := project.recipe.model).base_model == base.name:
        end = None if section.eos_token in section.special_tokens else section.eos_token
        # The base has no rows for the recipe's new tokens.
        section = msgspec.structs.replace(section, eos_token=end, special_tokens=())
        form = PromptFormat.of(_tokenizer(project, base.folder, section))
    else:
        form = PromptFormat.of(own)
    return Tuned(adapter, base, form)


def _base_of(project: Project, adapter: Adapter, named: str | None) -> ModelFiles:
    record = adapter.record
    recipe_base = project.recipe.model.base_model if project.recipe else None
    if record:
        name, commit = record.base_model, record.base_commit
    else:
        name = adapter.config.get("base_model_name_or_path") or recipe_base or ""
        commit = adapter.of_run("summary").get("model_commit") or adapter.config.get("revision")
        commit = commit or base_revision(project)
    if named:
        base = open_model(project, named, revision=commit if named == name else None)
        if record and not base.commit and sample_hash(base) != record.base_sample:
            say(f"warning: the weights of {named} are not those that this adapter was trained on")
        return base
    if record:  # any folder will do that holds the same weights, and no other
        for place in filter(None, (recipe_base, name, record.base_folder)):
            with contextlib.suppress(ModelError):
                if project.resolve(place).is_dir():
                    base = open_model(project, place)
                    if sample_hash(base) == record.base_sample:
                        return base
        if not commit or project.resolve(name).is_dir():
            there = "holds other weights" if project.resolve(name).is_dir() else "is not here"
            raise UserError(f"this adapter's base model, {name}, {there}", _NAME_THE_BASE)
    if not name:
        raise UserError("this adapter does not name its base model", _NAME_THE_BASE)
    try:
        return open_model(project, name, revision=commit)
    except ModelError as error:
        fix = f"{error.fix}; or {_NAME_THE_BASE}" if error.fix else _NAME_THE_BASE
        raise UserError(error.message, fix, code=error.code) from error


def _tokenizer(project: Project, folder: Path, section: Model) -> Tokenizer:
    tokenizer = Tokenizer.of_recipe(project, folder, section)
    if section.chat_template and tokenizer.template_problem:
        raise tokenizer.template_problem
    return tokenizer


def _trained_format(
    project: Project, adapter: Adapter, base: Tokenizer, python: str | None, *, other_base: bool
) -> PromptFormat:
    try:
        if recorded := adapter.recorded_format:
            return recorded
        if adapter.section("model"):
            return _format_of_older_run(project, adapter, base, other_base)
        found = OtherRun(project, adapter.folder, base, python).prompt_format()
        return found.stopping_after_answers(base)
    except UnknownFormat as unknown:
        fix = f"add --chat-template with the one that it was trained with: {_CHOICES}"
        raise UserError(
            f"the prompt format of {short_path(adapter.folder)} is unknown: {unknown}",
            f"{unknown.fix}, or {fix}" if unknown.fix else fix,
        ) from None


def _format_of_older_run(
    project: Project, adapter: Adapter, base: Tokenizer, other_base: bool
) -> PromptFormat:
    """Its run has only the name of its template, and a hash of that with the base's tokenizer."""
    section = msgspec.convert({"base_model": "?"} | adapter.section("model"), Model)
    try:
        tokenizer = _tokenizer(project, base.folder, section)
    except ModelError as error:
        raise UnknownFormat(error.message) from error
    then = adapter.of_run("run").get("identity", {}).get("the tokenizer")
    is_file = section.chat_template and section.chat_template.lower() not in NAMED_TEMPLATES
    if then not in (None, tokenizer.fingerprint) and (is_file or not other_base):
        changed = section.chat_template if is_file else "the base model's chat template"
        raise UnknownFormat(f"{changed} or the tokenizer has changed since it was trained")
    return PromptFormat.of(tokenizer)


def _chosen_format(
    project: Project, adapter: Adapter | None, base: Tokenizer, choice: str
) -> PromptFormat:
    """But for `recipe`, it replaces only the template. The adapter's tokens stay."""
    if choice == "recipe":
        return PromptFormat.of(_tokenizer(project, base.folder, project.require_recipe().model))
    known = PromptFormat.of(base)
    if adapter and (record := adapter.record):
        known = PromptFormat(None, record.eos_token, record.special_tokens)
    elif adapter and (section := adapter.section("model")):
        tokens = section.get("special_tokens") or ()
        known = PromptFormat.of(Tokenizer(base.folder, None, section.get("eos_token"), tokens))
    elif adapter:
        known = OtherRun(project, adapter.folder, base, None).saved
    path = Path(choice).expanduser()
    if choice == "base":
        form = replace(known, template=PromptFormat.of(base).template)
    elif choice in NAMED_TEMPLATES:
        added = [token.content for token in known.tokens]
        end = None if known.eos_token == base.own_eos_token else known.eos_token
        form = replace(
            PromptFormat.of(Tokenizer(base.folder, choice, end, added)), tokens=known.tokens
        )
    elif path.is_dir():
        form = replace(known, template=Tokenizer(path).template.source)
    elif path.is_file():
        form = replace(known, template=Tokenizer(base.folder, path).template.source)
    else:
        raise UserError(f"--chat-template cannot be {choice!r:.80}", f"give {_CHOICES}")
    return form.stopping_after_answers(base)
