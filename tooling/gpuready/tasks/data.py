"""Tasks for the dataset."""

from __future__ import annotations

import sys
from pathlib import Path

from gpuready.base import console
from gpuready.base.errors import EXIT_BLOCKED, EXIT_OK, UserError
from gpuready.project import Project
from gpuready.report.output import print_json, show_result
from gpuready.tasks.common import ANY_CONFIG, OVERRIDES, column_mapping, task, whole_number


@task(
    takes=OVERRIDES,
    repeatable=["source"],
    source='A file, folder, glob or Hub dataset ("owner/name split=train[:10%]") to read in place'
    " of the recipe's sources. May be repeated.",
    out="The folder to write to (default: that of data.dataset_path).",
    columns="Which field holds what, such as prompt=question,completion=answer.",
    include_ingested="Also read data.ingested_sources.",
    include_synthetic="Also read data.synthetic_sources.",
    max_rejected="The share of records that may be rejected, such as 0.05 (default 0.02).",
    force="Prepare even if nothing has changed, and overwrite files that we did not write.",
)
def prepare(
    project: Project,
    source: list[str] | None = None,
    out: str | None = None,
    columns: str | None = None,
    include_ingested: bool = False,
    include_synthetic: bool = False,
    max_rejected: str | None = None,
    force: bool = False,
    json: bool = False,
) -> None:
    """Convert, de-duplicate and split your data into train and eval sets."""
    from gpuready.data import prepare as preparation
    from gpuready.data.manifest import Flags
    from gpuready.data.sources import portable

    flags = Flags(
        sources=tuple(portable(name, Path.cwd(), project.root) for name in source or ()),
        columns=column_mapping(columns),
        include_ingested=include_ingested,
        include_synthetic=include_synthetic,
    )
    folder = Path(out).expanduser().absolute() if out else None
    result = preparation.prepare(
        project, flags, out=folder, max_rejected=_share(max_rejected), again=force, overwrite=force
    )
    show_result(result.describe(), result.to_json(), json=json)


def _share(text: str | None) -> float | None:
    if text is not None and not (text.replace(".", "", 1).isdecimal() and float(text) <= 1):
        raise UserError(
            f"--max-rejected cannot be {text!r}", "use a share from 0 to 1, such as 0.05"
        )
    return None if text is None else float(text)


@task(
    takes=ANY_CONFIG,
    remainder="command",
    row="The row's line in the file, as findings give it, or a command's example (default 1).",
    quick="Read the files alone, without starting the trainer.",
    for_gpu="The card that the run is shown (default: A100).",
    uncontained="Run a command even where the system cannot keep it from writing elsewhere.",
    eval="Take it from the eval set.",
    file="Where the config names several files, part of the name of this one.",
)
def inspect(
    project: Project,
    row: str = "1",
    eval: bool = False,
    json: bool = False,
    file: str | None = None,
    python: str | None = None,
    quick: bool = False,
    for_gpu: str = "A100 80GB",
    uncontained: bool = False,
) -> None:
    """Show a row as the model sees it, with the trained tokens marked."""
    from gpuready.catalog.cards import find_card, split_count
    from gpuready.facts import Facts, Options
    from gpuready.facts.inspection import inspect as inspect_row

    line, (count, card) = whole_number("row", row), split_count(for_gpu)
    options = Options(
        python=python,
        device="cpu",
        quick=quick,
        for_gpu=find_card(card),
        gpu_count=count,
        uncontained=uncontained,
    )
    facts = Facts(project, options)
    inspection = inspect_row(facts, line, evaluation=eval, file=file or "")
    if json:
        print_json(inspection.to_json())
    else:
        print(inspection.render(colour=console.wants_colour(sys.stdout)))


@task()
def threshold(project: Project, json: bool = False) -> int:
    """Count your examples against the least that the recipe demands."""
    from gpuready.checks.corpus import quotas
    from gpuready.checks.preflight import first_fault
    from gpuready.facts import Facts, Options
    from gpuready.report.terminal import table

    facts = Facts(project, Options(device="cpu", quick=True, only=("corpus",)))
    if facts.recipe.corpus is None:
        raise UserError("the recipe sets no thresholds", "add a corpus section to it")
    fault = first_fault(facts)
    if fault and fault.family == "data":
        raise UserError(fault.detail, fault.fix)
    demands = quotas(facts.project, facts.recipe)
    rows = [
        [quota.name, *(f"{n:,}" for n in (quota.found, quota.needed, quota.shortfall))]
        for quota in demands
    ]
    verdict = (
        "NOT MET: see the shortfall above." if fault else "MET: the corpus meets every threshold."
    )
    if fault and fault.id != "corpus.threshold":
        verdict = f"NOT MET: {fault.detail}."
    fields = {
        "met": not fault,
        "quotas": [{**q._asdict(), "shortfall": q.shortfall} for q in demands],
    }
    show_result(f"{table(rows, ['', 'have', 'need', 'short'])}\n\n{verdict}", fields, json=json)
    return EXIT_BLOCKED if fault else EXIT_OK


TASKS = (prepare, inspect, threshold)
