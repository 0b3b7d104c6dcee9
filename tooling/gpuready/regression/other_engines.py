"""Adapters for other people's engines."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from gpuready.base import process
from gpuready.base.errors import UserError
from gpuready.engine.models import TINY, default_quant, find_gguf
from gpuready.engine.runner import Result
from gpuready.project import Project
from gpuready.regression.adapter import TIMEOUT, Adapter, CacheRuns, NoData, Repeat, floor_for
from gpuready.regression.compare import Comparison, Limits
from gpuready.telemetry import colibri, llamacpp
from gpuready.telemetry.colibri_style import DEFAULT_REFERENCE
from gpuready.telemetry.thresholds import Thresholds


class Colibri(Adapter):
    engine = colibri.NAME
    activities = ("disk_wait", "expert_matmul", "attention", "head", "other")
    routed = True

    _ALL_SLOTS, _FEW_SLOTS = 256, 2
    _UNQUANTIZED = ("16", "16")
    _LIMITS = Limits(agreement=0.9)  # its reference holds only the top tokens, where ties can flip

    def __init__(self, program: Path, project: Project, model: str | None, thresholds: Thresholds):
        if not model or not (snap := project.resolve(model)).is_dir():
            raise UserError("colibri needs its own model folder", "name that folder with --model")
        places = [os.environ.get("REF"), snap / DEFAULT_REFERENCE, DEFAULT_REFERENCE]
        if not (found := [place for place in places if place and os.path.isfile(place)]):
            raise UserError(f"colibri needs a {DEFAULT_REFERENCE}", "set REF to its path")
        super().__init__(snap.name, thresholds)
        self._program = program
        self._variables: dict[str, str | None] = {
            **dict.fromkeys(("REPLAY", "TF", "PROMPT")),
            "SNAP": str(snap),
            "REF": os.path.abspath(found[0]),
            "PROF": "1",
            "CAP_RAISE": "0",
        }

    def _run(self, slots: int = _ALL_SLOTS, **variables: str) -> Result:
        command = [str(self._program), str(slots), *self._UNQUANTIZED]
        finished = process.run(command, env=self._variables | variables, timeout=TIMEOUT)
        return Result(finished, colibri.parse(finished.stdout, finished.stderr)).checked()

    def time(self) -> Result:
        """It decodes once a process, so the repeats are separate runs."""
        return max((self._run(REPLAY="1") for _ in range(3)), key=_speed)

    def compare_with_oracle(self) -> list[Comparison]:
        run = self._run(TF="1").run
        right, total = run.matches or (0, 0)
        unlisted = total - right != len(run.mismatches)
        unusable = "its count of mismatches differs from its list" if unlisted else None
        wrong = sorted(run.mismatches)
        return [Comparison("teacher forcing", self._LIMITS, total, wrong, unusable=unusable)]

    def repeats(self) -> Iterator[Repeat]:
        yield Repeat("two greedy runs", self._run(), self._run())

    def cache_runs(self) -> CacheRuns:
        return CacheRuns(self._run(), {self._FEW_SLOTS: self._run(self._FEW_SLOTS)})


class LlamaCpp(Adapter):
    """For llama-bench, or for llama-completion, which also shows what it generates."""

    engine = llamacpp.NAME

    _ATTEMPTS = 5

    def __init__(self, program: Path, project: Project, model: str | None, thresholds: Thresholds):
        super().__init__(Path(model or TINY).name, thresholds)
        self._is_bench = "bench" in program.name
        file = find_gguf(project, model or TINY, default_quant(project))
        self._command = [str(program), "-m", str(file), "-n", "32"]
        if self._is_bench:
            self._command += ["-p", "32", "-r", "5", "-o", "json"]
        else:
            self._command += ["-p", "The capital of", "-c", "256", "--temp", "0"]
            self._command += ["--ignore-eos", "-no-cnv"]
        self.quant = None if file.name == self.name else default_quant(project)
        if (model or TINY) != TINY:
            self.floor = floor_for(file)

    def time(self) -> Result:
        """After a very short run, llama-completion can exit before its log is all written."""
        for _ in range(self._ATTEMPTS):
            finished = process.run(self._command, timeout=TIMEOUT)
            result = Result(finished, llamacpp.parse(finished.stdout, finished.stderr)).checked()
            if not result.run.problems:
                break
        return result

    def repeats(self) -> Iterator[Repeat]:
        if self._is_bench:
            raise NoData("llama-bench prints no tokens; llama-completion does")
        yield Repeat("two greedy runs", self.timed, self.time())


ADAPTERS: dict[str, Callable[[Path, Project, str | None, Thresholds], Adapter]] = {
    colibri.NAME: Colibri,
    llamacpp.NAME: LlamaCpp,
}
_BY_PROGRAM = {"colibri": colibri.NAME, "glm": colibri.NAME, "llama-": llamacpp.NAME}


def open_adapter(spec: str, project: Project, model: str | None, thresholds: Thresholds) -> Adapter:
    """`spec` is ADAPTER:PATH, or a path whose file name tells the adapter."""
    name, _, path = spec.partition(":")
    if name not in ADAPTERS or not path:
        path = spec
        name = next(
            (n for start, n in _BY_PROGRAM.items() if Path(path).name.startswith(start)), ""
        )
    if not name:
        choices = " or ".join(f"--engine {adapter}:{path}" for adapter in ADAPTERS)
        raise UserError(f"cannot tell which engine {path} is", f"use {choices}")
    if not (program := shutil.which(os.path.expanduser(path))):
        raise UserError(f"there is no program at {path}", "build it, or correct --engine")
    return ADAPTERS[name](Path(program).absolute(), project, model, thresholds)


def _speed(result: Result) -> float:
    return result.run.stage.tok_s if result.run.stage else 0
