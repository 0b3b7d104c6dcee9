"""Does a training step of the full model fit in memory?"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpuready.base.console import say, size
from gpuready.catalog.cards import CARDS
from gpuready.checks.cache import remembered
from gpuready.checks.facts import WORKER_TIMEOUT, Facts
from gpuready.checks.framework import check
from gpuready.findings import Finding, failed, passed, skipped, warned
from gpuready.model.errors import ModelError
from gpuready.workers import client

if TYPE_CHECKING:
    from gpuready.model.files import ModelFiles
    from gpuready.recipe.schema import Recipe
    from gpuready.run.fit import Estimate

_NEAR = 0.9
_OFTEN_RENTED = (
    "T4", "L4", "A10G", "RTX 3090", "RTX 4090", "RTX 5090", "L40S", "RTX A6000", "A100", "H100",
    "H200",
)  # fmt: skip


class _Tracer:
    def __init__(self, facts: Facts, model: ModelFiles):
        self._facts, self._model = facts, model
        cluster = facts.options.cluster
        self.gpus = facts.planned_gpus[: cluster.processes if cluster else 1]
        self.length = _longest_row(facts)

    def trace(self, recipes: Sequence[Recipe], enough: float) -> tuple[list[Estimate], str | None]:
        """Each recipe in turn, until one needs no more than `enough`, and any failure."""
        from gpuready.run.fit import Estimate, tensor_budget
        from gpuready.run.request import model_job

        jobs = [model_job(recipe, self._model, self.gpus) for recipe in recipes]
        request = {"jobs": jobs, "length": self.length, "budget": tensor_budget(enough)}

        def ask() -> client.Reply:
            say("Tracing the memory of a training step...")
            python = self._facts.interpreter.executable
            return client.call(python, "training.memory", request, timeout=WORKER_TIMEOUT)

        messages, problem = remembered(self._facts, [request, self._model.config], ask)
        return [Estimate(message["parts"]) for message in messages if "parts" in message], problem


@check("run.memory", needs=["stack.works", "config.recipe"], after=["config.gpu"])
def fits(facts: Facts) -> Finding:
    if (model := _described_model(facts)) is None:
        return skipped("follows from the faults of the model")
    tracer = _Tracer(facts, model)
    free = min(gpu.free or 0 for gpu in tracer.gpus) if tracer.gpus else facts.host.memory
    if not free:
        return skipped("the free memory is unknown")
    estimates, problem = tracer.trace([facts.recipe], 0)
    if problem:
        return _untraceable(facts.recipe, model, problem, free)
    (estimate,) = estimates
    figures = {"total": estimate.total, "available": free, "length": tracer.length}
    facts.extra["memory"] = estimate.parts | figures
    where = f"on the {tracer.gpus[0].name}" if tracer.gpus else "of RAM"
    detail = (
        f"{tracer.length:,} tokens a row need {size(estimate.total)} of {size(free)} {where}:"
        f" {estimate.describe()}{_cards_that_fit(estimate) if facts.options.for_gpu else ''}"
    )
    if estimate.total <= _NEAR * free:
        return passed(detail)
    report = failed if estimate.total > free else warned
    return report("run.out-of-memory", detail, _remedy(facts.recipe, tracer, free))


def _described_model(facts: Facts) -> ModelFiles | None:
    """A folder with only a config.json cannot be trained, but is enough to ask what would fit."""
    from gpuready.model.files import ModelFiles
    from gpuready.model.weights import Weights

    try:
        return facts.model if facts.model.config else None
    except ModelError:
        name = facts.recipe.model.base_model
        bare = ModelFiles(name, facts.project.resolve(name), Weights({}, {}))
    try:
        return bare if bare.config else None
    except ModelError:
        return None


def _longest_row(facts: Facts) -> int:
    """Before there is data, the longest that there could be."""
    limit = facts.recipe.model.max_seq_length
    try:
        lengths = [length for scan in facts.scans.both for length in scan.summary.lengths]
    except FileNotFoundError:
        return limit
    return min(max(lengths, default=limit), limit)


def _remedy(recipe: Recipe, tracer: _Tracer, free: int) -> str:
    from gpuready.run.fit import changes, savings

    smaller = list(savings(recipe))
    tried = tracer.trace(smaller, _NEAR * free)[0] if smaller else []
    if not tried or tried[-1].total > free:
        return "lower model.max_seq_length, or use a smaller model or more memory"
    lines = " and ".join(changes(recipe, smaller[len(tried) - 1]))
    return f"set {lines}, which needs {size(tried[-1].total)}"


def _untraceable(recipe: Recipe, model: ModelFiles, problem: str, free: int) -> Finding:
    """Some models choose their shapes from the data. Their weights are still a floor."""
    least = model.weights.parameters * (0.5 if recipe.quantization.load_in_4bit else 2)
    if least > free:
        detail = f"the weights alone need {size(least)}, and there is {size(free)}"
        return failed("run.out-of-memory", detail, "use a smaller model or more memory")
    return skipped(f"a step cannot be traced: {problem}")


def _cards_that_fit(estimate: Estimate) -> str:
    common = [card for card in CARDS if card.name.rpartition(" ")[0] in _OFTEN_RENTED]
    common.sort(key=lambda card: card.total or 0)
    names = [card.name for card in common if estimate.total <= _NEAR * (card.total or 0)]
    return f". It fits: {', '.join(names)}" if names else ". No common card holds it"
