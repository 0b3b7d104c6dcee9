"""The task that starts a project."""

from __future__ import annotations

from pathlib import Path

from gpuready.base import system
from gpuready.report.output import show_result
from gpuready.tasks.common import column_mapping, task


@task(
    repeatable=["data"],
    config="Where to write the recipe (default: training/config.yaml).",
    model="The model to tune: a Hub name or a folder (default: a small one).",
    data="Your own data: a file, folder, glob or Hub dataset. May be repeated.",
    columns="Which field of that data holds what, such as prompt=question,completion=answer.",
)
def init(
    config: str | None = None,
    model: str | None = None,
    data: list[str] | None = None,
    columns: str | None = None,
    json: bool = False,
) -> None:
    """Start a project in this folder, overwriting nothing.

    It writes a recipe, a tasks.py and a noxfile.py.
    """
    from gpuready.project import DEFAULT_RECIPE, Project
    from gpuready.workflow.init import initialise

    recipe = Path(config or DEFAULT_RECIPE).absolute()
    made = initialise(
        Path.cwd(), recipe, model=model, data=data or [], columns=column_mapping(columns)
    )
    step = ("all",) if system.is_linux() else ("preflight", "--for-gpu", "RTX 4090")
    text = f"{made.describe()}\n\nNext: {Project.find(recipe).command(*step)}"
    show_result(text, vars(made), json=json)


TASKS = (init,)
