"""PyTorch's logits for the fixtures, computed once."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpuready import workers
from gpuready.base.console import say
from gpuready.base.files import fingerprint, hash_file, locked, replacing
from gpuready.engine.checkpoint import Floats
from gpuready.engine.models import cached_files
from gpuready.machine.interpreter import Interpreter
from gpuready.regression.fixtures import Fixture
from gpuready.workers import client
from gpuready.workers.messages.reference import REFERENCE, ReferenceJob

_TIMEOUT = 3600


def references(fixtures: Sequence[Fixture], interpreter: Interpreter) -> list[dict[str, Floats]]:
    """For each, by quantization: the logits after each of its `ids`, then those of its eval rows.
    An export has "f32" as well. All that are missing come from one start of PyTorch."""
    packages = [
        file.name
        for folder in interpreter.path
        for package in ("torch", "transformers")
        for file in folder.glob(f"{package}-*-info")
    ]
    software = packages, hash_file(Path(workers.__file__).with_name("reference.py"))
    paths = [_paths(fixture, software) for fixture in fixtures]
    name = fixtures[0].name
    with locked(_folder(fixtures[0]) / "lock", f"computing PyTorch's logits for {name}"):
        missing = [
            (fixture, quant, path)
            for fixture, own in zip(fixtures, paths, strict=True)
            for quant, path in own.items()
            if not path.exists()
        ]
        if missing:
            say(f"Computing PyTorch's logits for {name}...")
            _compute(interpreter.executable, missing)
        return [{quant: np.load(path) for quant, path in own.items()} for own in paths]


def _folder(fixture: Fixture) -> Path:
    return fixture.source.project.state("references", fingerprint(fixture.source.name))


def _job(fixture: Fixture) -> ReferenceJob:
    job: ReferenceJob = {
        "folder": fixture.source.files.folder,
        "ids": fixture.ids,
        "routers": list(fixture.source.architecture.family.routers),
    }
    if rows := fixture.eval_rows:
        job["rows"], job["every"] = rows.ids, rows.every
    return job


def _paths(fixture: Fixture, software: object) -> dict[str, Path]:
    key = fingerprint(fixture.source.identity, {**_job(fixture), "folder": None}, software)
    quants = (*fixture.quants, "f32") if fixture.is_export else fixture.quants
    return {quant: _folder(fixture) / f"{quant}-{key}.npy" for quant in quants}


def _compute(python: Path, wanted: Sequence[tuple[Fixture, str, Path]]) -> None:
    with contextlib.ExitStack() as stack:
        jobs: list[ReferenceJob] = []
        for fixture, quant, path in wanted:
            fixture.source.files.download()
            for outdated in cached_files(path.parent, quant, ".npy"):
                outdated.unlink()
            out = stack.enter_context(replacing(path))
            jobs.append({**_job(fixture), "quant": quant, "out": out})
        client.call(python, REFERENCE, jobs, timeout=_TIMEOUT, env=client.WITHOUT_GPU).result()
