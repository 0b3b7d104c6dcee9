"""The last checks, which use the trainer itself: does a step fit, and does it run?"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from gpuready import __version__, workers
from gpuready.catalog.cards import CARDS
from gpuready.checks.facts import WORKER_TIMEOUT, Facts
from gpuready.checks.framework import check
from gpuready.checks.stack import install_tested_set
from gpuready.console import say, size
from gpuready.files import atomic_write, fingerprint, hash_file
from gpuready.findings import Finding, failed, passed, skipped, warned
from gpuready.workers import client
from gpuready.workers.protocol import Message

if TYPE_CHECKING:
    from gpuready.job.fit import Estimate
    from gpuready.recipe.schema import Recipe

_NEAR = 0.9
_RENTED = (
    "T4",
    "L4",
    "A10G",
    "RTX 3090",
    "RTX 4090",
    "RTX 5090",
    "L40S",
    "RTX A6000",
    "A100",
    "H100",
    "H200",
)
_SETTINGS_PREFIXES = ("CUDA", "LD_", "BNB_", "PYTORCH_", "TORCH_", "TRITON_", "ACCELERATE_", "CC")


def _software(facts: Facts) -> list[object]:
    """All the code that a worker's answer depends on. Reinstalling a package changes its date."""
    packages = [
        (str(p), p.metadata.stat().st_mtime_ns) for p in facts.environment.packages.values()
    ]
    ours = [hash_file(file) for file in sorted(Path(workers.__file__).parent.rglob("*.py"))]
    return [__version__, facts.interpreter.executable, packages, ours, facts.model.config]


def _remembered(
    facts: Facts, key: object, ask: Callable[[], client.Reply]
) -> tuple[list[Message], str | None]:
    """A worker's messages and its failure. Only success is remembered."""
    file = facts.project.state("proofs") / fingerprint(_software(facts), key)
    if file.exists():
        return json.loads(file.read_text()), None
    reply = ask()
    problem = (reply.messages or [{}])[-1].get("error") or (
        reply.failure and f"Python {reply.failure}"
    )
    if not problem:
        atomic_write(file, json.dumps(reply.messages))
    return reply.messages, problem


def _longest_row(facts: Facts) -> int:
    """Before there is data, the longest that there could be."""
    limit = facts.recipe.model.max_seq_length
    try:
        return min(
            max((n for scan in facts.scans.both for n in scan.summary.lengths), default=limit),
            limit,
        )
    except FileNotFoundError:
        return limit


@check("run.memory", needs=["stack.works", "model.targets"], after=["config.gpu", "model.context"])
def memory(facts: Facts) -> Finding:
    from gpuready.job import fit
    from gpuready.job.request import model_job

    gpus, length = facts.planned_gpus, _longest_row(facts)
    gpus = gpus[: facts.options.cluster.processes if facts.options.cluster else 1]
    free = min(gpu.free or 0 for gpu in gpus) if gpus else facts.host.memory
    if not free:
        return skipped("the free memory is unknown")

    def trace(recipes: list[Recipe], budget: float) -> tuple[list[Estimate], str | None]:
        request = {
            "jobs": [model_job(r, facts.model, gpus) for r in recipes],
            "length": length,
            "budget": budget,
        }

        def ask() -> client.Reply:
            say("Tracing the memory of a training step...")
            return client.call(
                facts.interpreter.executable, "training.memory", request, timeout=WORKER_TIMEOUT
            )

        messages, problem = _remembered(facts, request, ask)
        return [
            fit.Estimate(message["parts"]) for message in messages if "parts" in message
        ], problem

    estimates, problem = trace([facts.recipe], 0)
    if problem:
        return _untraceable(facts, problem, free)
    estimate = estimates[0]
    facts.extra["memory"] = {
        **estimate.parts,
        "total": estimate.total,
        "available": free,
        "length": length,
    }
    where = f"on the {gpus[0].name}" if gpus else "of RAM"
    detail = (
        f"{length:,} tokens a row need {size(estimate.total)} of {size(free)}"
        f" {where}: {estimate.describe()}"
    )
    detail += _cards_that_fit(estimate) if facts.options.for_gpu else ""
    if estimate.total <= _NEAR * free:
        return passed(detail)
    smaller = list(fit.savings(facts.recipe))
    budget = fit.tensor_budget(_NEAR * free)
    tried = trace(smaller, budget)[0] if smaller else []
    fix = "lower model.max_seq_length, or use a smaller model or more memory"
    if tried and tried[-1].total <= free:
        lines = " and ".join(fit.changes(facts.recipe, smaller[len(tried) - 1]))
        fix = f"set {lines}, which needs {size(tried[-1].total)}"
    return (failed if estimate.total > free else warned)("run.out-of-memory", detail, fix)


def _untraceable(facts: Facts, problem: str, free: int) -> Finding:
    """Some models choose their shapes from the data. Their weights are still a floor."""
    least = facts.model.weights.parameters * (0.5 if facts.recipe.quantization.load_in_4bit else 2)
    if least > free:
        detail = f"the weights alone need {size(least)}, and there is {size(free)}"
        return failed("run.out-of-memory", detail, "use a smaller model or more memory")
    return skipped(f"this model's step cannot be traced: {problem}")


def _cards_that_fit(estimate: Estimate) -> str:
    common = sorted(
        (card for card in CARDS if card.name.rpartition(" ")[0] in _RENTED),
        key=lambda card: card.total or 0,
    )
    names = [card.name for card in common if estimate.total <= _NEAR * (card.total or 0)]
    return f". It fits: {', '.join(names)}" if names else ". No common card holds it"


@check(
    "run.rehearsal",
    needs=["stack.works", "model.template", "data.files"],
    after=[
        "config.gpu",
        "model.context",
        "model.targets",
        "data.rows",
        "data.template",
        "data.length",
        "data.tokens",
    ],
)
def rehearsal(facts: Facts) -> Finding:
    from gpuready.job.request import one_gpu
    from gpuready.model.layers import targeted

    job, lora = facts.training_job(), facts.recipe.lora
    # A target may name layers that the miniature lacks, so only the kinds of layer are kept.
    matched = [
        name for names in targeted(lora, facts.model.weights.shapes).values() for name in names
    ]
    if matched and "all-linear" not in lora.target_modules:
        job["recipe"]["lora"]["target_modules"] = sorted(
            {name.rpartition(".")[2] for name in matched}
        )
    machine = [
        os.uname(),
        facts.on_gpu
        and (facts.driver.version, facts.driver.cuda.version, [g.uuid for g in facts.gpus]),
    ]
    settings = {
        name: value for name, value in os.environ.items() if name.startswith(_SETTINGS_PREFIXES)
    }

    def ask() -> client.Reply:
        say("Rehearsing the run on a two-layer copy of the model...")
        return client.call(
            facts.interpreter.executable,
            "training.rehearse",
            job,
            timeout=WORKER_TIMEOUT,
            env=one_gpu(),
        )

    messages, problem = _remembered(facts, [job, machine, settings], ask)
    if problem:
        stage = messages[-1]["stage"] if messages else "starting"
        fix = f"correct the setting that this names, or run `{install_tested_set(facts)}`"
        return failed("run.rehearsal-failed", f"{stage} fails: {problem}", fix)
    return passed(
        f"a two-layer copy trains in {job['precision']} on the longest rows, saves and resumes"
    )
