"""An adapter merged into a GGUF file for `generate`, which is kept until either changes."""

from __future__ import annotations

import shutil
from pathlib import Path

from gpuready.base.files import fingerprint, hash_file, locked
from gpuready.engine.architectures import Architecture
from gpuready.engine.models import Source, cached_files
from gpuready.project import Project
from gpuready.training.export import export
from gpuready.training.tuned import Tuned

_SOURCES = ("training/export*.py", "engine/*.py", "model/*.py", "workers/training/*.py")


def merged_gguf(project: Project, tuned: Tuned, *, quant: str, python: str | None) -> Path:
    assert tuned.adapter is not None
    adapter, base = tuned.adapter, tuned.base
    architecture = Architecture(base.config)  # these two raise before any weights download
    list(architecture.parts(base.weights.shapes))
    package = Path(__file__).parent.parent
    code = sorted(file for pattern in _SOURCES for file in package.glob(pattern))
    key = fingerprint(
        [hash_file(file) for file in (*adapter.files, *code)],
        Source(project, base.name, base, architecture).identity,
        tuned.form,
    )
    cache = project.state("merged", fingerprint(adapter.folder.resolve()))
    path, scratch = cache / f"{quant}-{key}.gguf", cache / "export"
    with locked(cache / "lock", "merging this adapter"):
        if not path.exists():
            for outdated in cached_files(cache, quant, ".gguf"):
                outdated.unlink()
            shutil.rmtree(scratch, ignore_errors=True)
            try:
                out = scratch / "model.gguf"
                export(project, tuned, quant=quant, out=out, python=python)
                out.rename(path)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return path
