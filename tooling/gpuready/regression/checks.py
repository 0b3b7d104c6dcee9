"""The checks of one engine on one model.

Other programs can only add time, so each timing check passes if any repeat does. A real fault
shows in all of them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from gpuready.base.console import plural
from gpuready.checks.framework import Check, check
from gpuready.engine.record import Stage
from gpuready.engine.runner import EngineFailed, Result
from gpuready.findings import Finding, failed, not_applicable, passed, skipped
from gpuready.regression import sampling
from gpuready.regression.adapter import Adapter, CacheRuns, Claim, NoData
from gpuready.regression.compare import Comparison

FactsT = TypeVar("FactsT")

_FIND_THE_CHANGE = "find the change to the engine or its compiler that brought this, and fix it"
_PROFILE_SLACK = 0.01


def regressed(code: str, detail: str) -> Finding:
    return failed(code, detail, _FIND_THE_CHANGE)


def engine_check(
    check_id: str, title: str, *, needs: Sequence[str] = (), after: Sequence[str] = ()
) -> Callable[[Callable[[FactsT], Finding]], Check[FactsT]]:
    """A check for which an engine that fails is a finding, and one with no data a skip."""

    def decorate(judge: Callable[[FactsT], Finding]) -> Check[FactsT]:
        @functools.wraps(judge)
        def guarded(facts: FactsT) -> Finding:
            try:
                return judge(facts)
            except NoData as reason:
                return not_applicable(str(reason))
            except EngineFailed as error:
                return failed("engine.crashed", error.message, error.fix or _FIND_THE_CHANGE)

        return check(check_id, title=title, needs=needs, after=after)(guarded)

    return decorate


@engine_check("engine.telemetry", "The engine's output parses to its end")
def telemetry(adapter: Adapter) -> Finding:
    run = adapter.timed.run
    problems = [*run.problems, *([] if run.decodes else ["it times no decode"])]
    found = {"throughput": all(stage.tok_s > 0 for stage in run.decodes)}
    if adapter.activities:
        found["profile"] = all(stage.profile for stage in run.decodes)
    if adapter.routed:
        found["hit rate"] = all(stage.hit_rate is not None for stage in run.decodes)
    problems += [f"it lacks the {name}" for name, present in found.items() if not present]
    if problems:
        return regressed("engine.garbled", "; ".join(problems[:3]))
    return passed(f"reports {', '.join(found)}")


@engine_check("engine.oracle", "The logits match PyTorch's", needs=["engine.telemetry"])
def oracle(adapter: Adapter) -> Finding:
    try:
        adapter.comparisons = comparisons = adapter.compare_with_oracle()
    except NoData as reason:
        return skipped(str(reason))  # without this check, a run cannot end as passed
    if fault := first_fault(comparisons):
        return regressed("engine.wrong-logits", fault)
    worst = max(comparisons, key=lambda comparison: comparison.kl)
    runs = f" at worst, in {len(comparisons)} runs" if len(comparisons) > 1 else ""
    return passed(worst.describe() + runs)


def first_fault(comparisons: Sequence[Comparison]) -> str | None:
    faults = [fault for comparison in comparisons if (fault := comparison.fault)]
    if len(faults) > 1:
        return f"{faults[0]}; {len(faults)} of {len(comparisons)} runs are wrong"
    return faults[0] if faults else None if comparisons else "nothing was compared"


@engine_check(
    "engine.determinism",
    "The same input gives the same output",
    needs=["engine.telemetry"],
    after=["engine.oracle"],
)
def determinism(adapter: Adapter) -> Finding:
    labels = []
    for label, first, second, model in adapter.repeats():
        fault = difference(first, second)
        rates = [[stage.hit_rate for stage in result.run.decodes] for result in (first, second)]
        if not fault and all(rates) and rates[0] != rates[1]:
            fault = f"the hit rates are {rates[0]} and {rates[1]}"
        if fault:
            return regressed(
                "engine.nondeterministic", f"{label}{model and f' of {model}'}: {fault}"
            )
        labels.append(label)
    return passed(f"the same output from {'; '.join(dict.fromkeys(labels))}")


def difference(first: Result, second: Result) -> str | None:
    """How two runs' outputs differ, if they do. Having none counts."""
    ours, theirs = (result.run.tokens or result.run.text or () for result in (first, second))
    if not (ours and theirs) and (first.logits is None or not first.logits.size):
        return "nothing was generated"
    if ours != theirs:
        shared = min(len(ours), len(theirs))
        at = next((i for i in range(shared) if ours[i] != theirs[i]), shared)
        return f"the output differs from position {at} on"
    if not np.array_equal(np.asarray(first.logits), np.asarray(second.logits)):
        return "the tokens are the same, but the logits are not" if ours else "the logits differ"
    return None


@engine_check(
    "engine.sampling",
    "Tokens are drawn from the engine's own logits",
    needs=["engine.telemetry"],
    after=["engine.determinism"],
)
def sampler(adapter: Adapter) -> Finding:
    return judge_samples(adapter.samples())


def judge_samples(samples: Sequence[sampling.Sample]) -> Finding:
    if fault := sampling.fault(samples):
        return regressed("engine.wrong-sample", fault)
    count = sum(len(sample.result.run.tokens) for sample in samples)
    return passed(f"{count:,} tokens at {len(samples)} settings fit their logits")


@engine_check(
    "engine.interface",
    "Flags, stop tokens, refusals and telemetry are as documented",
    needs=["engine.telemetry"],
    after=["engine.sampling", "engine.cache"],
)
def interface(adapter: Adapter) -> Finding:
    return judge_interface(adapter.interface())


def judge_interface(claims: Iterable[Claim]) -> Finding:
    if fault := _first_false(claims):
        return regressed("engine.wrong-behaviour", fault)
    return passed("flags, stop tokens, refusals and telemetry are as documented")


def _first_false(claims: Iterable[Claim]) -> str | None:
    wrong = (claim for claim in claims if claim.found != claim.expected)
    return next((f"{what}: found {found}, expected {due}" for what, found, due in wrong), None)


@engine_check(
    "engine.cache",
    "A smaller expert cache changes only the hit rate",
    needs=["engine.telemetry"],
    after=["engine.oracle"],
)
def cache(adapter: Adapter) -> Finding:
    return judge_cache(adapter.cache_runs())


def judge_cache(runs: CacheRuns) -> Finding:
    if not runs.smaller:
        raise NoData("the model has a single expert")
    for slots, result in runs.smaller.items():
        if fault := difference(runs.full, result):
            detail = f"with {plural(slots, 'slot')} a layer in place of all, {fault}"
            return regressed("engine.cache-changes-output", detail)
    for label, first, second, model in runs.others:
        if fault := difference(first, second):
            return regressed("engine.cache-changes-output", f"{model} {label}: {fault}")
    full, *smaller = (
        (result.run.stage and result.run.stage.hit_rate) or 0
        for result in (runs.full, *runs.smaller.values())
    )
    rates = ", ".join(f"{rate:.0%} with {n}" for n, rate in zip(runs.smaller, smaller, strict=True))
    rates = f"hits are {rates} and {full:.0%} with all"
    never_keeps = len(smaller) > 1 and not smaller[-1]
    if smaller[0] >= full or never_keeps:
        return regressed("engine.cache-ineffective", f"by slots a layer, {rates}")
    if fault := _first_false(runs.lru or ()):
        return regressed("engine.cache-not-lru", fault)
    modelled = ", and the misses of an LRU list" if runs.lru else ""
    return passed(f"the same output with fewer slots{modelled}; {rates}")


@engine_check(
    "engine.profile", "The profile's phases add up to the time taken", needs=["engine.telemetry"]
)
def profile(adapter: Adapter) -> Finding:
    if not adapter.activities:
        raise NoData(f"{adapter.engine} reports no profile")
    run = adapter.timed.run
    for name, stages in (("decode", run.decodes), ("prefill", run.prefills)):
        # A stall can hide time that is counted twice, but cannot cause it.
        doubled = [stage for stage in stages if _excess(stage) > _slack(stage)]
        faults = [_profile_fault(stage, adapter.activities) for stage in doubled or stages]
        if faults and all(faults):
            return regressed("engine.bad-profile", f"in the {name}, {faults[0]}")
    return passed(f"{len(adapter.activities)} phases add up to the time taken")


def _slack(stage: Stage) -> float:
    return stage.timer_step * len(stage.profile) + _PROFILE_SLACK * stage.seconds


def _excess(stage: Stage) -> float:
    return sum(stage.profile.values()) - stage.seconds


def _profile_fault(stage: Stage, activities: Sequence[str]) -> str | None:
    if missing := [name for name in activities if name not in stage.profile]:
        return f"{missing[0]} is missing"
    for name, seconds in stage.profile.items():
        if not seconds >= -_slack(stage):
            return f"{name} is {seconds:.3g} s"
    if not abs(_excess(stage)) <= _slack(stage):
        total = sum(stage.profile.values())
        return f"the phases add up to {total:.3g} s, but it took {stage.seconds:.3g} s"
    return None


@engine_check("engine.throughput", "Decoding is faster than the floor", needs=["engine.telemetry"])
def throughput(adapter: Adapter) -> Finding:
    speed = max(stage.tok_s for stage in adapter.timed.run.decodes)
    detail = f"decodes at {speed:,.0f} tok/s; the floor is {adapter.floor:,.3g}"
    if not speed > adapter.floor:
        return failed("engine.too-slow", detail, "`gpuready bench` shows where the time goes")
    return passed(detail)


@engine_check(
    "engine.disk-wait",
    "A model in memory does not wait for the disk",
    needs=["engine.telemetry"],
    after=["engine.cache"],
)
def disk_wait(adapter: Adapter) -> Finding:
    if not adapter.activities:
        raise NoData(f"{adapter.engine} reports no disk time")
    if not adapter.routed:
        raise NoData("a dense model reads nothing while it runs")
    shares = [s for stage in adapter.timed.run.decodes if (s := stage.disk_wait_share) is not None]
    if not shares:
        raise NoData("the run was too short for its timers")
    limit = adapter.thresholds.max_disk_wait_share
    detail = f"{min(shares):.1%} of the time with every expert cached; the limit is {limit:.0%}"
    if not min(shares) < limit:
        return regressed("engine.disk-bound", detail)
    return passed(detail)


@engine_check(
    "engine.baseline",
    "The build is no slower than the baseline",
    needs=["engine.telemetry"],
    after=["engine.oracle", "engine.cache"],
)
def baseline(adapter: Adapter) -> Finding:
    return adapter.compare_with_baseline()


@engine_check(
    "engine.quantization",
    "The quantized export stays close to the unquantized model",
    needs=["engine.oracle"],
)
def quantization(adapter: Adapter) -> Finding:
    return adapter.quantization_cost()


CHECKS = (
    telemetry, oracle, determinism, sampler, cache, interface, profile, throughput, disk_wait,
    baseline,
)  # fmt: skip
