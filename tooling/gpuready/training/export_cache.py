"""An adapter merged into a GGUF file for `generate`, which is kept until either changes."""

from __future__ import annotations

import shutil
from pathlib import Path

from gpuready.base.errors import UserError
from gpuready.base.files import fingerprint, hash_file, locked
from gpuready.engine.models import cached_files, open_source
from gpuready.project import Project
from gpuready.training.adapter import Adapter
from gpuready.training.export import export, trained_tokenizer

_SOURCES = ("training/export*.py", "engine/*.py", "model/*.py", "workers/training/*.py")


def merged_gguf(
    project: Project, folder: Path, *, model: str | None, quant: str, python: str | None
) -> Path:
    if model and model.endswith(".gguf"):
        raise UserError("no adapter can be merged into a GGUF file", "leave out --model")
    adapter = Adapter.checked(folder)
    name = model or adapter.base_model or project.require_recipe().model.base_model
    base = open_source(project, name)
    package = Path(__file__).parent.parent
    code = sorted(file for pattern in _SOURCES for file in package.glob(pattern))
    key = fingerprint(
        [hash_file(file) for file in (*adapter.files, *code)],
        base.identity,
        trained_tokenizer(project, base.files, adapter)[0].fingerprint,
    )
    cache = project.state("merged", fingerprint(folder.resolve()))
    path, scratch = cache / f"{quant}-{key}.gguf", cache / "export"
    with locked(cache / "lock", "merging this adapter"):
        if not path.exists():
            for outdated in cached_files(cache, quant, ".gguf"):
                outdated.unlink()
            shutil.rmtree(scratch, ignore_errors=True)
            try:
                out = scratch / "model.gguf"
                export(project, model=name, adapter=folder, quant=quant, out=out, python=python)
                out.rename(path)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return path
