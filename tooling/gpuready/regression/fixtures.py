"""The models that engines are judged on, their inputs, and PyTorch's logits for those."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES

from gpuready import workers
from gpuready.base.console import say, size
from gpuready.base.files import fingerprint, hash_file, locked, replacing
from gpuready.engine.bench import random_ids
from gpuready.engine.checkpoint import Floats
from gpuready.engine.convert import QUANTS
from gpuready.engine.errors import Unsupported
from gpuready.engine.models import TINY, Source, cached_files, default_quant, open_source
from gpuready.machine.host import read_host
from gpuready.machine.interpreter import Interpreter
from gpuready.project import Project
from gpuready.regression.compare import Limits, limits_for
from gpuready.workers import client
from gpuready.workers.messages.reference import REFERENCE, ReferenceJob

# More than two of the CPU's panels of positions, and no multiple of any tile.
_POSITIONS = 71
_TEXT = (
    "The lighthouse keeper climbed the 114 steps every evening, wound the clockwork and trimmed the"
    " wick. From the gallery she could see three fishing boats coming home ahead of the storm. In"
    " the morning she wrote the wind, the weather and the name of every ship in the log, as her"
    " father had done before her, and then she slept until noon while the gulls argued on the roof."
)
_ORACLE_BYTES_PER_PARAMETER = 7  # float32 weights, and a second copy of some while they load
_SPARE_BYTES = 2 << 30
_REFERENCE_TIMEOUT = 3600


class CannotJudge(Exception):
    """Why a model is left out. Nothing is known against it."""


@dataclass(frozen=True)
class Fixture:
    source: Source
    quant: str  # the one that is timed

    @property
    def name(self) -> str:
        return self.source.name.rstrip("/").rpartition("/")[2]

    @property
    def is_tiny(self) -> bool:
        return self.source.name == TINY

    @property
    def quants(self) -> tuple[str, ...]:
        return tuple(QUANTS) if self.is_tiny else (self.quant,)

    @cached_property
    def model(self) -> Path:
        return self.source.gguf(self.quant)

    @cached_property
    def ids(self) -> list[int]:
        architecture = self.source.architecture
        count = min(_POSITIONS, architecture.count("context_length"))
        if self.is_tiny:
            return random_ids(count, architecture.vocab)
        return self.source.tokenizer.encode(_TEXT, add_special_tokens=True)[:count]

    def limits(self, quant: str) -> Limits:
        return limits_for(quant, tiny=self.is_tiny, routed=bool(self.source.experts))

    def references(self, interpreter: Interpreter) -> dict[str, Floats]:
        """PyTorch's logits after each of `ids`, by quantization. Computed once."""
        packages = [
            file.name
            for folder in interpreter.path
            for package in ("torch", "transformers")
            for file in folder.glob(f"{package}-*-info")
        ]
        worker = hash_file(Path(workers.__file__).with_name("reference.py"))
        key = fingerprint(self.source.identity, self.ids, packages, worker)
        folder = self.source.project.state("references", fingerprint(self.source.name))
        paths = {quant: folder / f"{quant}-{key}.npy" for quant in self.quants}
        with locked(folder / "lock", f"computing PyTorch's logits for {self.name}"):
            if missing := {quant: path for quant, path in paths.items() if not path.exists()}:
                say(f"Computing PyTorch's logits for {self.name}...")
                for quant in missing:
                    for outdated in cached_files(folder, quant, ".npy"):
                        outdated.unlink()
                self._compute(interpreter.executable, missing)
            return {quant: np.load(path) for quant, path in paths.items()}

    def _compute(self, python: Path, paths: dict[str, Path]) -> None:
        self.source.files.download()
        job: ReferenceJob = {
            "folder": self.source.files.folder,
            "ids": self.ids,
            "routers": list(self.source.architecture.family.routers),
        }
        with contextlib.ExitStack() as stack:
            jobs: list[ReferenceJob] = [
                {**job, "quant": quant, "out": stack.enter_context(replacing(path))}
                for quant, path in paths.items()
            ]
            client.call(
                python, REFERENCE, jobs, timeout=_REFERENCE_TIMEOUT, env=client.WITHOUT_GPU
            ).result()


def open_fixture(project: Project, name: str, *, oracle: bool = True) -> Fixture:
    """With no `oracle` to run, only the engine's own copy of the weights must fit in memory."""
    quant = "q8_0" if name == TINY else default_quant(project)
    block, block_bytes = GGML_QUANT_SIZES[QUANTS[quant]]
    each = _ORACLE_BYTES_PER_PARAMETER if oracle else block_bytes / block
    try:
        source = open_source(project, name)
        needed = int(source.files.weights.parameters * each) + _SPARE_BYTES
        if name != TINY and (memory := read_host().memory) and needed > memory:
            raise CannotJudge(
                f"{name} is too large to compare here: that takes about {size(needed)} of memory,"
                f" and this machine has {size(memory)}"
            )
        fixture = Fixture(source, quant)
        fixture.model  # noqa: B018 (converting can also find something unsupported)
    except Unsupported as error:
        raise CannotJudge(f"{name}: {error.message}") from error
    return fixture
