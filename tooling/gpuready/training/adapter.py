"""A trained adapter's folder, and the record in it of how it was trained."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.model.files import ModelFiles
from gpuready.model.weights import read_json, read_weights
from gpuready.plan.folder import RunFolder
from gpuready.training.prompt_format import PromptFormat, Token
from gpuready.workers.checkpoints import BEST, RECORD, TEMPLATE

ADAPTER_VERSION = 1
_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WHOLE = "copy the whole adapter"
_NAME_IN_A_RUN = re.compile(rf"adapter|{re.escape(BEST)}|checkpoint-\d+(\.gpuready)*")
_EMBEDDING = re.compile(r"\.(embed_tokens|lm_head|wte|embed_in|embed_out)(\.base_layer)?\.weight$")


class Record(msgspec.Struct, frozen=True, kw_only=True):
    version: int
    base_model: str  # as the recipe named it
    base_commit: str | None  # of a model from the Hub
    base_folder: str | None  # of any other
    base_sample: str
    load_in_4bit: bool
    has_template: bool  # in TEMPLATE, beside this record
    eos_token: str | None
    special_tokens: tuple[Token, ...]


def describing_files(base: ModelFiles, form: PromptFormat, *, in_4_bits: bool) -> dict[str, str]:
    """What every copy of an adapter needs, to be served as it was trained."""
    record = Record(
        version=ADAPTER_VERSION,
        base_model=base.name,
        base_commit=base.commit,
        base_folder=None if base.commit else str(base.folder.absolute()),
        base_sample=sample_hash(base),
        load_in_4bit=in_4_bits,
        has_template=form.template is not None,
        eos_token=form.eos_token,
        special_tokens=form.tokens,
    )
    files = {RECORD: msgspec.json.format(msgspec.json.encode(record)).decode() + "\n"}
    return files if form.template is None else files | {TEMPLATE: form.template}


def sample_hash(model: ModelFiles) -> str:
    """Of a few bytes from the middle of each tensor, which tells models apart in a moment."""
    weights, digest = model.weights, hashlib.sha256()
    spans = [(t.file, t.start, t.end) for _, t in sorted(weights.tensors.items())]
    if weights.pickled:
        spans = [(file, 0, size) for file, size in sorted(weights.file_sizes.items())]
    for file, start, end in spans:
        middle = (start + end) // 2
        digest.update(model.read(file, middle, min(middle + 64, end)))
    return digest.hexdigest()


@dataclass(frozen=True)
class Adapter:
    folder: Path

    @classmethod
    def checked(cls, folder: Path) -> Adapter:
        if not (folder / _CONFIG).exists():
            inner, fix = RunFolder(folder).adapter, f"name the folder that has {_CONFIG}"
            fix += f", {short_path(inner)}" if (inner / _CONFIG).exists() else ""
            raise UserError(f"{short_path(folder)} holds no adapter", fix)
        adapter = cls(folder)
        if len(adapter.files) < 2:
            raise UserError(f"{short_path(folder)} has no {_WEIGHTS[0]}", _WHOLE)
        adapter.embedding_rows  # noqa: B018  # raises if the weights were cut short
        return adapter

    @property
    def files(self) -> list[Path]:
        return [path for name in (_CONFIG, *_WEIGHTS) if (path := self.folder / name).exists()]

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / _CONFIG)

    @cached_property
    def embedding_rows(self) -> int:
        """0 unless it holds a whole embedding, which other trainers pad past the last token."""
        shapes = read_weights([self.files[1]]).shapes
        return max((s[0] for name, s in shapes.items() if _EMBEDDING.search(name)), default=0)

    @cached_property
    def record(self) -> Record | None:
        """None if another trainer made it, or an older gpuready."""
        if not (file := self.folder / RECORD).exists():
            return None
        content = read_json(file)
        if isinstance(version := content.get("version"), int) and version > ADAPTER_VERSION:
            raise UserError(
                f"{short_path(file)} was written by a newer gpuready", "upgrade gpuready"
            )
        try:
            return msgspec.convert(content, Record)
        except msgspec.ValidationError as error:
            raise UserError(f"{short_path(file)} is damaged: {error}", _WHOLE) from error

    @property
    def recorded_format(self) -> PromptFormat | None:
        if not (record := self.record):
            return None
        if record.has_template and not (self.folder / TEMPLATE).is_file():
            raise UserError(f"{short_path(self.folder)} has lost its {TEMPLATE}", _WHOLE)
        source = (self.folder / TEMPLATE).read_text("utf-8") if record.has_template else None
        return PromptFormat(source, record.eos_token, record.special_tokens)

    def of_run(self, name: str) -> dict[str, Any]:
        """`run` or `summary`, which is all that older releases recorded. Empty for a copy."""
        is_in_place = _NAME_IN_A_RUN.fullmatch(self.folder.name)
        return RunFolder(self.folder.parent).read(name) if is_in_place else {}

    def section(self, name: str) -> dict[str, Any]:
        """That section of its run's recipe. Empty if unknown."""
        identity, prefix = self.of_run("run").get("identity", {}), f"{name}."
        recorded = {k.removeprefix(prefix): v for k, v in identity.items() if k.startswith(prefix)}
        return recorded or dict(self.of_run("summary").get("recipe", {}).get(name, {}))
