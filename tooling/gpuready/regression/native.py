"""The adapter for our own engine."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from gpuready.base import process
from gpuready.engine.build import KERNEL_CHECK
from gpuready.engine.checkpoint import Floats
from gpuready.engine.events import REPORT_ERRORS
from gpuready.engine.runner import Engine, EngineFailed, Mode, Option, Result
from gpuready.findings import Finding
from gpuready.machine.interpreter import Interpreter
from gpuready.regression import baseline, interface, lru, probe, quantization
from gpuready.regression.adapter import Adapter, CacheRuns, Claim, NoData, Repeat, floor_for
from gpuready.regression.compare import Comparison, Limits, compare
from gpuready.regression.fixtures import Fixture, open_suite
from gpuready.regression.references import references
from gpuready.regression.sampling import Sample
from gpuready.regression.suite import POSITIONS
from gpuready.telemetry.thresholds import Thresholds
from gpuready.workers.client import parse_messages

_PROMPT, _NEW_TOKENS = 16, 24
_DECODED = range(200, POSITIONS)
_PATHS: dict[Mode, str] = {"teacher": "prefill", "replay": "decode"}
# By temperature and top-p. The last two leave little to chance, so a few draws judge them.
_DRAWS = {
    **dict.fromkeys([(0.6, 1.0), (1.5, 1.0), (0.7, 0.9), (1.8, 0.5)], 5000),
    **dict.fromkeys([(0.01, 1.0), (5.0, 1e-6)], 200),
}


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
        self.is_export = fixture.is_export
        self._prefills: dict[tuple[str, str], Result] = {}  # of the suite, by model and format
        if not fixture.is_tiny:
            self.floor = floor_for(fixture.model)

    def time(self) -> Result:
        options = {
            "prompt_length": min(_PROMPT, len(self._fixture.ids) // 2),
            "repeat": 9 if self._fixture.is_tiny else 3,
            "expert_slots": self._experts or None,
        }
        return self._ours.run("replay", self._fixture.model, self._fixture.ids, options)

    @cached_property
    def _suite(self) -> list[Fixture]:
        """The other tiny models, which are judged along with the first."""
        return open_suite(self._fixture.source.project) if self._fixture.is_tiny else []

    @cached_property
    def _references(self) -> list[dict[str, Floats]]:
        return references([self._fixture, *self._suite], self._interpreter)

    @cached_property
    def _eval_logits(self) -> Floats:
        return self._fixture.eval_logits(self._ours)

    def compare_with_oracle(self) -> list[Comparison]:
        fixture, expected = self._fixture, self._references[0]
        kernel_sets = self._ours.kernel_sets()[: None if fixture.is_tiny else 1]
        comparisons, count = [], len(fixture.ids)
        for quant, kernels, mode in itertools.product(fixture.quants, kernel_sets, _PATHS):
            result = self._ours.run(
                mode, fixture.file(quant), fixture.ids, {"kernels": kernels}, logits=True
            )
            found, label = result.checked().logits, f"{quant} {kernels} {_PATHS[mode]}"
            comparisons.append(
                compare(label, found, expected[quant][:count], fixture.limits(quant))
            )
        if fixture.eval_rows:
            label, wanted = f"{fixture.quant} on the eval rows", expected[fixture.quant][count:]
            comparisons.append(
                compare(label, self._eval_logits, wanted, fixture.limits(fixture.quant))
            )
        # Whole models leave some shapes out. These runs do not.
        for kernels in kernel_sets if fixture.is_tiny else ():
            if wrong := wrong_operations(self._ours, kernels):
                comparisons.append(Comparison(kernels, Limits(), 0, unusable=wrong))
        if not any(comparison.fault for comparison in comparisons):
            comparisons += self._compare_suite(kernel_sets)
        return comparisons

    def _compare_suite(self, kernel_sets: list[str]) -> Iterator[Comparison]:
        for fixture, expected in zip(self._suite, self._references[1:], strict=True):
            for quant, kernels in itertools.product(fixture.quants, kernel_sets):
                result = teacher_force(self._ours, fixture, quant, kernels=kernels)
                self._prefills.setdefault((fixture.name, quant), result)
                label = f"{fixture.label(quant)} {kernels} prefill of {fixture.name}"
                yield compare(label, result.logits, expected[quant], fixture.limits(quant))

    def quantization_cost(self) -> Finding:
        fixture, unquantized = self._fixture, self._references[0]["f32"]
        if fixture.eval_rows:
            return quantization.judge(fixture, self._eval_logits, unquantized[len(fixture.ids) :])
        found = teacher_force(self._ours, fixture, fixture.quant).logits
        return quantization.judge(fixture, np.asarray(found), unquantized)

    def repeats(self) -> Iterator[Repeat]:
        # With half of the experts cached, the hit rate has something to say.
        greedy = {"expert_slots": self._experts // 2 or None}
        first, second = (generate(self._ours, self._fixture, **greedy, threads=n) for n in (1, 3))
        yield Repeat("greedy runs on 1 and 3 threads", first, second)
        first, second = (
            generate(self._ours, self._fixture, temperature=1.5, top_p=0.98, seed=7) for _ in "ab"
        )
        yield Repeat("two sampled runs with one seed", first, second)
        yield force_again(self._ours, self._fixture, first, threads=5)
        for fixture in self._suite:
            for quant in fixture.quants:
                prefill = self._prefills.get((fixture.name, quant))
                prefill = prefill or teacher_force(self._ours, fixture, quant)
                yield decode_again(self._ours, fixture, quant, prefill, _DECODED, threads=3)

    def samples(self) -> list[Sample]:
        return samples(self._ours, self._fixture)

    def interface(self) -> Iterator[Claim]:
        if not self._fixture.is_tiny:
            raise NoData("the interface is judged with the tiny model")
        return interface.claims(self._ours)

    def cache_runs(self) -> CacheRuns:
        if not self._experts:
            raise NoData("a dense model has no experts")
        return cache_runs(self._ours, self._fixture, self._suite)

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


def teacher_force(engine: Engine, fixture: Fixture, quant: str, **options: Option) -> Result:
    return engine.run("teacher", fixture.file(quant), fixture.ids, options, logits=True).checked()


def decode_again(
    engine: Engine, fixture: Fixture, quant: str, prefill: Result, span: range, **options: Option
) -> Repeat:
    """Some positions of a prefill, and the same ones decoded."""
    options["prompt_length"] = span.start
    ids = fixture.ids[: span.stop]
    decode = engine.run("replay", fixture.file(quant), ids, options, logits=True).checked()
    same = replace(prefill, logits=np.asarray(prefill.logits)[span.start - 1 : span.stop])
    return Repeat("a prefill and a decode", same, decode, fixture.name)


def _prompt(fixture: Fixture) -> list[int]:
    return fixture.ids[: min(_PROMPT, len(fixture.ids) // 2)]


def generate(engine: Engine, fixture: Fixture, **options: Option) -> Result:
    options |= {"tokens": _NEW_TOKENS, "stop": -1}
    return engine.run("generate", fixture.model, _prompt(fixture), options, logits=True).checked()


def force_again(engine: Engine, fixture: Fixture, generated: Result, **options: Option) -> Repeat:
    """Only this shows that each token that was drawn went back in, at its own position."""
    prompt = _prompt(fixture)
    ids = [*prompt, *generated.run.tokens[:-1]]
    forced = engine.run("teacher", fixture.model, ids, options, logits=True).checked()
    same = replace(generated, logits=np.asarray(forced.logits)[len(prompt) - 1 :])
    return Repeat("a generation and a prefill of its tokens", generated, same)


def samples(engine: Engine, fixture: Fixture) -> list[Sample]:
    """A few tokens from the fixture. With the tiny one, thousands from the probe as well."""
    made = [
        Sample(generate(engine, fixture)),
        Sample(generate(engine, fixture, temperature=0.5, top_p=0.8), 0.5, 0.8),
    ]
    if not fixture.is_tiny:
        return made
    draws = _DRAWS
    if engine.backend != "cpu":  # its logits go to the same sampler, on the host
        draws = {(0.7, 0.9): min(probe.length_for(engine), 2000)}
    with probe.written() as model:
        for seed, ((temperature, top_p), count) in enumerate(draws.items(), 1):
            made.append(_draw(engine, model, seed, count, temperature, top_p))
    if engine.backend == "cpu":
        with probe.written(tensors=probe.with_huge_logits()) as model:
            made.append(_draw(engine, model, seed=len(draws) + 1, count=500, temperature=1))
    return made


def _draw(
    engine: Engine, model: Path, seed: int, count: int, temperature: float, top_p: float = 1
) -> Sample:
    options = {"temperature": temperature, "tokens": count, "seed": seed, "stop": -1}
    nucleus = {"top_p": top_p} if top_p < 1 else {}
    result = engine.run("generate", model, [0], options | nucleus, logits=True)
    return Sample(result.checked(), temperature, top_p)


def cache_runs(engine: Engine, fixture: Fixture, suite: Sequence[Fixture]) -> CacheRuns:
    """One slot makes a token's experts take turns in it; half of them lets some stay."""
    experts = fixture.source.experts
    sizes = sorted({1, max(experts // 2, 1)} - {experts})
    smaller = {slots: generate(engine, fixture, expert_slots=slots) for slots in sizes}
    others = [
        Repeat(
            "with 2 slots a layer in place of all",
            generate(engine, other),
            generate(engine, other, expert_slots=2),
            other.name,
        )
        for other in suite
        if other.source.experts
    ]
    full = generate(engine, fixture, expert_slots=experts)
    return CacheRuns(full, smaller, others, lru.claims(engine) if fixture.is_tiny else None)
