"""The adapter for our own engine."""

from __future__ import annotations

from collections.abc import Iterator

from gpuready.base import process
from gpuready.engine.build import KERNEL_CHECK
from gpuready.engine.events import REPORT_ERRORS
from gpuready.engine.runner import Engine, EngineFailed, Mode, Option, Result
from gpuready.findings import Finding
from gpuready.machine.interpreter import Interpreter
from gpuready.regression import baseline
from gpuready.regression.adapter import Adapter, CacheRuns, NoData, Repeat, floor_for
from gpuready.regression.compare import Comparison, Limits, compare
from gpuready.regression.fixtures import Fixture
from gpuready.telemetry.thresholds import Thresholds
from gpuready.workers.client import parse_messages

_PROMPT, _NEW_TOKENS = 16, 24
_PATHS: dict[Mode, str] = {"teacher": "prefill", "replay": "decode"}


class Native(Adapter):
    engine = "gpuready"
    activities = ("disk_wait", "expert_matmul", "dense_matmul", "attention", "head", "other")

    def __init__(
        self,
        ours: Engine,
        fixture: Fixture,
        thresholds: Thresholds,
        interpreter: Interpreter,
        kept: baseline.Baseline | None = None,
    ):
        super().__init__(fixture.name, thresholds)
        self._ours, self._fixture, self._interpreter, self._kept = ours, fixture, interpreter, kept
        self._experts = fixture.source.experts
        self.quant = fixture.quant
        self.routed = bool(self._experts)
        if not fixture.is_tiny:
            self.floor = floor_for(fixture.model)

    def time(self) -> Result:
        options = {
            "prompt_length": min(_PROMPT, len(self._fixture.ids) // 2),
            "repeat": 9 if self._fixture.is_tiny else 3,
            "expert_slots": self._experts or None,
        }
        return self._ours.run("replay", self._fixture.model, self._fixture.ids, options)

    def compare_with_oracle(self) -> list[Comparison]:
        fixture = self._fixture
        kernel_sets = self._ours.kernel_sets()[: None if fixture.is_tiny else 1]
        comparisons = []
        for quant, expected in fixture.references(self._interpreter).items():
            model = fixture.source.gguf(quant)
            for kernels in kernel_sets:
                for mode, path in _PATHS.items():
                    options = {"kernels": kernels}
                    result = self._ours.run(mode, model, fixture.ids, options, logits=True)
                    found, label = result.checked().logits, f"{quant} {kernels} {path}"
                    comparisons.append(compare(label, found, expected, fixture.limits(quant)))
        # The models leave some formats and shapes out. These runs do not.
        for kernels in kernel_sets if fixture.is_tiny else ():
            if wrong := wrong_operations(self._ours, kernels):
                comparisons.append(Comparison(kernels, Limits(), 0, unusable=wrong))
        return comparisons

    def repeats(self) -> Iterator[Repeat]:
        # With half of the experts cached, the hit rate has something to say.
        greedy = {"expert_slots": self._experts // 2 or None}
        first, second = (generate(self._ours, self._fixture, **greedy, threads=n) for n in (1, 3))
        yield Repeat("greedy runs on 1 and 3 threads", first, second)
        first, second = (
            generate(self._ours, self._fixture, temperature=1.5, top_p=0.98, seed=7) for _ in "ab"
        )
        yield Repeat("sampled runs with one seed", first, second)

    def cache_runs(self) -> CacheRuns:
        if not self._experts:
            raise NoData("a dense model has no experts")
        return cache_runs(self._ours, self._fixture)

    def compare_with_baseline(self) -> Finding:
        if not self._kept:
            raise NoData("there is no baseline; --save-baseline keeps one")
        return baseline.judge(self._ours, self._kept, self._fixture)


def wrong_operations(engine: Engine, *kernels: str) -> str | None:
    """Those that differ from their definitions when run one by one, on awkward shapes."""
    command = [str(engine.path.with_name(KERNEL_CHECK)), engine.backend, *kernels]
    finished = process.run(command, env=REPORT_ERRORS, timeout=engine.timeout)
    operations = [line for line in parse_messages(finished.stdout) if "operation" in line]
    if wrong := [operation for operation in operations if not operation["passed"]]:
        return "; ".join(
            "{operation} is off by {error:g} ({case})".format(**op) for op in wrong[:3]
        )
    if not finished.ok or not operations:
        raise EngineFailed.of(finished)
    return None


def generate(engine: Engine, fixture: Fixture, **options: Option) -> Result:
    options |= {"tokens": _NEW_TOKENS, "stop": -1}
    prompt = fixture.ids[: min(_PROMPT, len(fixture.ids) // 2)]
    return engine.run("generate", fixture.model, prompt, options, logits=True).checked()


def cache_runs(engine: Engine, fixture: Fixture) -> CacheRuns:
    """One slot makes a token's experts take turns in it; half of them lets some stay."""
    experts = fixture.source.experts
    sizes = sorted({1, max(experts // 2, 1)} - {experts})
    smaller = {slots: generate(engine, fixture, expert_slots=slots) for slots in sizes}
    return CacheRuns(generate(engine, fixture, expert_slots=experts), smaller)
