"""Is the corpus as large and as even as the recipe demands, and does the guard agree with it?"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpuready.base.console import plural
from gpuready.base.files import hash_file
from gpuready.checks.framework import check
from gpuready.data.conversation import category_of, is_synthetic
from gpuready.data.guard import GuardFailed, disagreements, read_examples
from gpuready.data.measure import MOST_PLACES
from gpuready.data.origins import places
from gpuready.data.outputs import Outputs
from gpuready.data.readers import read_records
from gpuready.data.record import BadFile, Row
from gpuready.findings import Finding, failed, not_applicable, passed, skipped
from gpuready.project import Project
from gpuready.recipe.schema import Recipe

_NO_SECTION = "the recipe has no corpus section"


class Quota(NamedTuple):
    name: str
    found: int
    needed: int

    @property
    def shortfall(self) -> int:
        return max(self.needed - self.found, 0)


def _files(project: Project, recipe: Recipe) -> list[Path]:
    """The train file, and the eval file if there is one."""
    outputs = Outputs.of(project, recipe.data)
    return [outputs.train, *([outputs.eval] if outputs.eval.is_file() else [])]


def _rows(files: Iterable[Path]) -> Iterator[Row]:
    records = (record for file in files for record in read_records(file))
    return (record.value for record in records if isinstance(record.value, dict))


def quotas(project: Project, recipe: Recipe) -> list[Quota]:
    if (corpus := recipe.corpus) is None:
        return []
    files = _files(project, recipe)
    curated = Counter(category_of(row) for row in _rows(files) if not is_synthetic(row))
    categories = sorted({*map(str.lower, corpus.categories), *curated} - {""})
    each = [
        Quota(f"category {name}", curated[name], corpus.min_per_category) for name in categories
    ]
    if corpus.min_per_category and not categories:
        each = [Quota("examples with a category", 0, corpus.min_per_category)]
    return [
        Quota("curated examples", sum(curated.values()), corpus.min_curated),
        *each,
        Quota("eval rows", sum(1 for _ in _rows(files[1:])), corpus.min_eval),
    ]


@check(
    "corpus.threshold",
    title="The corpus meets the recipe's thresholds",
    needs=["data.rows"],
    after=["data.fresh"],
)
def threshold(recipe: Recipe, project: Project) -> Finding:
    if not (demands := quotas(project, recipe)):
        return not_applicable(_NO_SECTION)
    if short := [quota for quota in demands if quota.shortfall]:
        detail = "; ".join(f"{quota.name}: {quota.found:,} of {quota.needed:,}" for quota in short)
        fix = f"add examples to the sources, then run `{project.command('prepare')}`"
        where = project.loaded.place("corpus") if project.loaded else []
        return failed("corpus.below-threshold", detail, fix, where)
    total, *categories, evaluation = demands
    smallest = (
        f", {min(quota.found for quota in categories):,} or more a category," if categories else ""
    )
    return passed(f"{total.found:,} curated examples{smallest} and {evaluation.found:,} eval rows")


@check(
    "corpus.agreement",
    title="The guard agrees with the examples",
    needs=["data.rows", "safety.probes"],
    after=["data.fresh"],
)
def agreement(recipe: Recipe, project: Project, any_python: Path) -> Iterator[Finding]:
    safety = recipe.safety
    if recipe.corpus is None or safety is None:
        yield not_applicable(_NO_SECTION if safety else "the recipe has no safety section")
        return
    files = _files(project, recipe)
    has_outcome = Counter("expected" in row for row in _rows(files))
    stated, rows = has_outcome[True], has_outcome.total()
    wrong, where = 0, []
    try:
        for file in files:
            cases = disagreements(project, any_python, safety, read_examples(file))
            lines = [case.place.line or 0 for case in cases]
            wrong += len(lines)
            where += places(project, file, hash_file(file), lines[:MOST_PLACES])
    except (BadFile, GuardFailed) as error:
        yield failed("corpus.below-threshold", error.message, error.fix)
        return
    if wrong:
        detail = f"the guard disagrees with `expected` in {wrong:,} of {plural(stated, 'example')}"
        yield failed(
            "corpus.below-threshold", detail, "correct those examples, or the guard", where
        )
    elif stated < rows:
        yield skipped(f"{rows - stated:,} of {plural(rows, 'example')} have no `expected` outcome")
    else:
        yield passed(f"the guard agrees with all {plural(stated, 'example')}")
