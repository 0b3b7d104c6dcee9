"""Does the recipe's guard block what it must, and allow what it must?"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from gpuready.checks.framework import check
from gpuready.data.guard import Case, GuardFailed, disagreements, read_probes
from gpuready.data.record import BadFile
from gpuready.findings import Finding, Place, failed, not_applicable, passed
from gpuready.project import Project
from gpuready.recipe.schema import Recipe


@check("safety.probes", title="The guard blocks and allows what it must")
def probes(recipe: Recipe, project: Project, any_python: Path) -> Iterator[Finding]:
    if (safety := recipe.safety) is None:
        yield not_applicable("the recipe has no safety section")
        return
    path = project.resolve(safety.probes)
    try:
        cases = read_probes(path)
        wrong = list(disagreements(project, any_python, safety, cases))
    except (BadFile, GuardFailed) as error:
        place = error.place if isinstance(error, GuardFailed) else Place.of(path, error.line)
        yield failed("safety.bypassed", error.message, error.fix, [place])
        return
    findings = [
        *_judge(cases, wrong, Place.of(path), allow=False),
        *_judge(cases, wrong, Place.of(path), allow=True),
    ]
    allowed = sum(case.allow for case in cases)
    yield from findings or [
        passed(f"the guard blocks {len(cases) - allowed} probes and allows {allowed}, as it must")
    ]


def _judge(cases: list[Case], wrong: list[Case], file: Place, *, allow: bool) -> Iterator[Finding]:
    code, must, did = (
        ("safety.over-blocking", "allow", "blocked")
        if allow
        else ("safety.bypassed", "block", "allowed")
    )
    total = sum(case.allow == allow for case in cases)
    if not total:
        yield failed(
            code,
            f"no probe shows that the guard can {must} anything",
            f'add one with "expect": "{must}"',
            [file],
        )
    elif missed := [case for case in wrong if case.allow == allow]:
        names = ", ".join(case.name for case in missed[:3]) + (", ..." if len(missed) > 3 else "")
        detail = f"the guard {did} {len(missed)} of the {total} probes that it must {must}: {names}"
        yield failed(code, detail, "fix the guard", [case.place for case in missed])
