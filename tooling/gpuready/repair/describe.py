"""A plan as the user sees it before agreeing to it."""

from __future__ import annotations

from packaging.requirements import Requirement

from gpuready.base.console import WIDTH, wrap
from gpuready.repair.plan import Installed, Plan
from gpuready.repair.sources import INDEX_VARIABLE, index_for
from gpuready.report.terminal import table


def describe_plan(plan: Plan, installed: Installed) -> str:
    now = {name: str(version) for name, version in installed.versions.items()}
    now |= {"torch": str(installed.torch)} if installed.torch else {}
    rows = []
    for requirement in map(Requirement, plan.install):
        before = now.get(requirement.name, "-")
        after = str(requirement.specifier).removeprefix("==") or "to suit torch"
        rows.append([requirement.name, before, "reinstalled" if after == before else after])
    if plan.fetch_torch and plan.build and plan.build.torch.cuda:
        rows.append(["triton, NVIDIA's libraries", "", "as torch requires"])
    rows += [[name, now[name], "removed"] for name in plan.remove]
    parts = [_paragraph(f"Problem: {plan.reason}"), table(rows, ["package", "now", "after"])]
    notes = [f"Note: {note}" for note in (*plan.notes, *_about_sources(plan))]
    notes += [f"Cost: {cost}" for cost in plan.costs]
    return "\n\n".join(filter(None, [*parts, "\n".join(map(_paragraph, notes))]))


def _about_sources(plan: Plan) -> list[str]:
    substitute = next((build for build in plan.substitutes if build.plain), None)
    if not plan.build or not plan.fetch_torch or plan.build.plain or not substitute:
        return []
    if index_for(plan.build):
        return [f"If PyTorch's index cannot be reached, {substitute} stands in."]
    return [
        f"{INDEX_VARIABLE} is none: unless pip's sources have {plan.build}, {substitute} stands in."
    ]


def _paragraph(text: str) -> str:
    return text if "\n" in text else "\n".join(wrap(text, WIDTH, "  "))
