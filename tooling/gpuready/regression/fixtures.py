"""The models that engines are judged on, and their inputs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES

from gpuready.base.console import size
from gpuready.engine.bench import random_ids
from gpuready.engine.checkpoint import Floats
from gpuready.engine.convert import QUANTS
from gpuready.engine.errors import Unsupported
from gpuready.engine.models import Source, default_quant, open_source, open_tiny
from gpuready.engine.runner import Engine
from gpuready.machine.host import read_host
from gpuready.project import Project
from gpuready.regression import suite
from gpuready.regression.compare import Limits, limits_for
from gpuready.regression.eval_rows import EvalRows, read_eval_rows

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
_EXPORT_RECORD = "export.json"


class CannotJudge(Exception):
    """Why a model is left out. Nothing is known against it."""


@dataclass(frozen=True)
class Fixture:
    source: Source
    quants: tuple[str, ...]  # the first is the one that is timed
    positions: int = _POSITIONS

    @property
    def name(self) -> str:
        return self.source.name.rstrip("/").rpartition("/")[2]

    @property
    def is_tiny(self) -> bool:
        return self.source.is_tiny

    @property
    def is_export(self) -> bool:
        return (self.source.files.folder / _EXPORT_RECORD).is_file()

    @property
    def quant(self) -> str:
        return self.quants[0]

    @cached_property
    def model(self) -> Path:
        return self.file(self.quant)

    def file(self, quant: str) -> Path:
        """An export's own file is the one that its user will run."""
        exported = _exported_file(self.source, quant)
        return exported if self.is_export and exported.is_file() else self.source.gguf(quant)

    @cached_property
    def ids(self) -> list[int]:
        architecture = self.source.architecture
        count = min(self.positions, architecture.context)
        if self.is_tiny or not (self.source.files.folder / "tokenizer.json").exists():
            return random_ids(count, architecture.vocab)
        return self.source.tokenizer.encode(_TEXT, add_special_tokens=True)[:count]

    @cached_property
    def eval_rows(self) -> EvalRows | None:
        return read_eval_rows(self.source) if self.is_export else None

    def eval_logits(self, engine: Engine) -> Floats:
        """At the positions of the eval rows that are compared."""
        assert self.eval_rows is not None
        options = {"every": self.eval_rows.every}
        results = (
            engine.run("teacher", self.model, ids, options, logits=True).checked()
            for ids in self.eval_rows.ids
        )
        return np.concatenate([np.asarray(result.logits) for result in results])

    def label(self, quant: str) -> str:
        return "q4_k" if self.source.packed else quant

    def limits(self, quant: str) -> Limits:
        return limits_for(self.label(quant), tiny=self.is_tiny, routed=bool(self.source.experts))


def _exported_file(source: Source, quant: str) -> Path:
    return source.files.folder / f"model-{quant}.gguf"


def open_suite(project: Project) -> list[Fixture]:
    return [
        Fixture(open_tiny(project, f"tiny {name}", config, packing), quants, suite.POSITIONS)
        for name, (config, quants, packing) in suite.SUITE.items()
    ]


def open_fixture(project: Project, name: str, *, oracle: bool = True) -> Fixture:
    """With no `oracle` to run, only the engine's own copy of the weights must fit in memory."""
    try:
        source = open_source(project, name)
        if source.is_tiny:
            return Fixture(source, tuple(dict.fromkeys(("q8_0", *QUANTS))))
        exported = [quant for quant in QUANTS if _exported_file(source, quant).is_file()]
        fixture = Fixture(source, (default_quant(project),))
        if fixture.is_export and exported and fixture.quant not in exported:
            fixture = Fixture(source, (exported[0],))
        block, block_bytes = GGML_QUANT_SIZES[QUANTS[fixture.quant]]
        each = _ORACLE_BYTES_PER_PARAMETER if oracle else block_bytes / block
        needed = int(source.files.weights.parameters * each) + _SPARE_BYTES
        if (memory := read_host().memory) and needed > memory:
            raise CannotJudge(
                f"{name} is too large to compare here: that takes about {size(needed)} of memory,"
                f" and this machine has {size(memory)}"
            )
        fixture.model  # noqa: B018 (converting can also find something unsupported)
    except Unsupported as error:
        raise CannotJudge(f"{name}: {error.message}") from error
    return fixture
