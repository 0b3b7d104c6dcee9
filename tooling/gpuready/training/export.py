"""`export`: a merged model as safetensors, and as a GGUF file for our engine and llama.cpp."""

from __future__ import annotations

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuready.base.commands import short_path
from gpuready.base.console import say, size
from gpuready.base.errors import UserError
from gpuready.base.files import locked, nearest_existing
from gpuready.base.system import uninterrupted
from gpuready.engine.architectures import Unsupported
from gpuready.engine.convert import convert
from gpuready.machine.host import read_host
from gpuready.machine.target import choose_target
from gpuready.model.files import ModelFiles, open_model
from gpuready.model.tokenizer import Tokenizer
from gpuready.model.weights import INDEX, read_json
from gpuready.project import Project
from gpuready.workers import client
from gpuready.workers.messages.export import MERGE, MergeRequest

EXPORT_VERSION = 1
_MARKER = "export.json"
_TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tokenizer.model",
    "chat_template.jinja", "chat_template.json", "generation_config.json",
)  # fmt: skip
# The distance between the logits, as a share of their length. bf16 keeps only eight bits.
_TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}
_PROBE = "def merge(base, adapter):\n    return base + adapter  # Is 1 + 1 still 2? It should be."


@dataclass(frozen=True)
class Exported:
    folder: Path
    gguf: Path | None
    error_share: float | None  # None when there was nothing to merge

    def describe(self) -> str:
        match = (
            ""
            if self.error_share is None
            else f"; its logits are within {self.error_share:.0e} of base plus adapter"
        )
        gguf = f"\nThe GGUF file is {short_path(self.gguf)}" if self.gguf else ""
        return f"Exported {short_path(self.folder)}{match}.{gguf}"

    def next_command(self, project: Project) -> str | None:
        if self.gguf is None:
            return None
        return project.command("generate", "--model", short_path(self.gguf), "--prompt", "Hello")

    def to_json(self) -> dict[str, Any]:
        return {"path": self.gguf or self.folder, **vars(self)}


def export(
    project: Project,
    *,
    model: str | None,
    adapter: Path | None,
    quant: str,
    out: Path | None,
    python: str | None,
) -> Exported:
    recipe = project.recipe
    name = (
        model
        or (_base_of(adapter) if adapter else None)
        or project.require_recipe().model.base_model
    )
    base = open_model(project, name)
    named_file = out if out and out.suffix == ".gguf" else None
    home = project.resolve(recipe.training.output_dir if recipe else "outputs")
    folder = (
        named_file.with_suffix("")
        if named_file
        else out or home / ("export" if adapter else "export-base")
    )
    _check_destination(folder, base)
    base.download()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".export-") as scratch:
        made = Path(scratch, "new")
        made.mkdir()
        error = _merge(project, base, adapter, made, python) if adapter else None
        if adapter is None:
            _copy_weights(base, made)
        for file in _TOKENIZER_FILES:
            if (base.folder / file).exists():
                shutil.copyfile(base.folder / file, made / file)
        if recipe and recipe.model.chat_template and name == recipe.model.base_model:
            _set_template(made, project.resolve(recipe.model.chat_template))
        gguf = _convert(made, quant, required=named_file is not None)
        record = {
            "version": EXPORT_VERSION,
            "base": name,
            "adapter": adapter and str(adapter),
            "files": sorted(file.name for file in made.iterdir()),
        }
        (made / _MARKER).write_text(json.dumps(record))
        with locked(project.state("locks") / "export", "exporting"):
            _put_in_place(made, folder, Path(scratch, "old"))
    path = folder / gguf if gguf else None
    return Exported(folder, path.replace(named_file) if path and named_file else path, error)


def _put_in_place(made: Path, folder: Path, bin_for_old: Path) -> None:
    """An earlier export is replaced whole, but what the user has put beside it stays."""
    with uninterrupted():
        if folder.exists():
            ours = {_MARKER, *read_json(folder / _MARKER).get("files", ())}
            for path in folder.iterdir():
                if path.name not in ours and not (made / path.name).exists():
                    path.rename(made / path.name)
            folder.rename(bin_for_old)
        made.rename(folder)


def _base_of(adapter: Path) -> str | None:
    if not (adapter / "adapter_config.json").exists():
        raise UserError(
            f"{short_path(adapter)} holds no adapter",
            "name the folder that has adapter_config.json",
        )
    return read_json(adapter / "adapter_config.json").get("base_model_name_or_path")


def _check_destination(folder: Path, base: ModelFiles) -> None:
    if (
        folder.exists()
        and not (folder / _MARKER).exists()
        and (folder.is_file() or any(folder.iterdir()))
    ):
        raise UserError(
            f"{short_path(folder)} holds files that we did not write",
            "name another place with --out",
        )
    if folder.resolve() == base.folder.resolve():
        raise UserError(
            f"{short_path(folder)} is the base model itself", "name another place with --out"
        )
    needed = base.weights.parameters * ({"float32": 4, "bfloat16": 2}[_dtype(base)] + 1)
    if needed > (free := shutil.disk_usage(nearest_existing(folder)).free):
        raise UserError(
            f"the export needs about {size(needed)}, and {size(free)} is free",
            "name a larger disk with --out",
        )


def _dtype(base: ModelFiles) -> str:
    """float32 keeps an adapter's smallest changes, if there is the memory for it."""
    return "float32" if 4 * base.weights.parameters < (read_host().memory or 0) / 4 else "bfloat16"


def _merge(
    project: Project, base: ModelFiles, adapter: Path, out: Path, python: str | None
) -> float:
    _base_of(adapter)
    say(f"Merging {short_path(adapter)} into {base.name}...")
    request: MergeRequest = {
        "base": str(base.folder),
        "adapter": str(adapter),
        "out": str(out),
        "dtype": _dtype(base),
        "ids": Tokenizer(base.folder).encode(_PROBE),
        "trust_remote_code": bool(project.recipe and project.recipe.model.trust_remote_code),
    }
    target = choose_target(project, python).python
    reply = client.call(target, MERGE, request, timeout=None, env=client.WITHOUT_GPU)
    if reply.problem:
        raise UserError(
            f"merging failed: {reply.problem}",
            f"check that the adapter was trained on {base.name}",
        )
    error, limit = reply.result()["error_share"], _TOLERANCES[_dtype(base)]
    if not error <= limit:
        raise UserError(
            f"the merged model's logits are {error:.1e} from base plus adapter, past the"
            f" limit of {limit:.0e}; nothing was written",
            "an adapter on tied embeddings cannot be merged: train again"
            " without embed_tokens and lm_head",
        )
    return error


def _copy_weights(base: ModelFiles, out: Path) -> None:
    for file in (*base.weights.file_sizes, INDEX, "config.json"):
        if (base.folder / file).exists():
            shutil.copyfile(base.folder / file, out / file)


def _set_template(folder: Path, template: Path) -> None:
    """The model must be used with the template that it was trained with, and no other."""
    shutil.copyfile(template, folder / "chat_template.jinja")
    settings = read_json(folder / "tokenizer_config.json")
    settings.pop("chat_template", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


def _convert(folder: Path, quant: str, *, required: bool) -> str | None:
    name = f"model-{quant}.gguf"
    say(f"Converting to {quant}...")
    try:
        convert(folder, folder / name, quant)
    except Unsupported as error:
        if required:
            raise
        say(f"No GGUF file is written: {error.message}")
        return None
    return name
