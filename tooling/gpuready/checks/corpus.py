"""Is the corpus as large and as even as the recipe demands, and does the guard agree with it?"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gpuready.base.console import plural
from gpuready.checks.framework import check
from gpuready.facts import Facts
from gpuready.findings import Finding, failed, not_applicable, passed, skipped

_NO_SECTION = "the recipe has no corpus section"


class Quota(NamedTuple):
    name: str
    found: int
    needed: int

    @property
    def shortfall(self) -> int:
        return max(self.needed - self.found, 0)


def quotas(facts: Facts) -> list[Quota]:
    corpus, scans = facts.recipe.corpus, facts.scans
    if corpus is None:
        return []
    curated = sum((Counter(scan.summary.curated) for scan in scans.both), Counter[str]())
    categories = sorted({*map(str.lower, corpus.categories), *curated} - {""})
    each = [
        Quota(f"category {name}", curated[name], corpus.min_per_category) for name in categories
    ]
    if corpus.min_per_category and not categories:
        each = [Quota("examples with a category", 0, corpus.min_per_category)]
    return [
        Quota("curated examples", sum(curated.values()), corpus.min_curated),
        *each,
        Quota("eval rows", scans.eval.summary.records if scans.eval else 0, corpus.min_eval),
    ]


@check(
    "corpus.threshold",
    title="The corpus meets the recipe's thresholds",
    needs=["data.rows"],
    after=["data.fresh"],
)
def threshold(facts: Facts) -> Finding:
    if not (demands := quotas(facts)):
        return not_applicable(_NO_SECTION)
    if short := [quota for quota in demands if quota.shortfall]:
        detail = "; ".join(f"{quota.name}: {quota.found:,} of {quota.needed:,}" for quota in short)
        fix = f"add examples to the sources, then run `{facts.project.command('prepare')}`"
        return failed("corpus.below-threshold", detail, fix, facts.recipe_place("corpus"))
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
def agreement(facts: Facts) -> Iterator[Finding]:
    from gpuready.data.guard import GuardFailed, disagreements, read_examples
    from gpuready.data.origins import places
    from gpuready.data.record import BadFile

    safety = facts.recipe.safety
    if facts.recipe.corpus is None or safety is None:
        yield not_applicable(_NO_SECTION if safety else "the recipe has no safety section")
        return
    summaries = [scan.summary for scan in facts.scans.both]
    stated, rows = sum(s.with_expectation for s in summaries), sum(s.records for s in summaries)
    wrong, where = 0, []
    try:
        for scan in facts.scans.both:
            cases = disagreements(facts.project, facts.any_python, safety, read_examples(scan.path))
            lines = [case.place.line or 0 for case in cases]
            wrong += len(lines)
            where += places(facts.project, scan.path, scan.sha256, lines)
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
