"""The task that compares a tuned model with its base."""

from __future__ import annotations

from pathlib import Path

from gpuready.base.system import POSIX
from gpuready.project import Project
from gpuready.report.output import show_result
from gpuready.tasks.common import ANY_CONFIG, choice, task, whole_number
from gpuready.tasks.tuning import CHAT_TEMPLATE_HELP


@task(
    takes=ANY_CONFIG,
    remainder="command",
    needs=POSIX,
    adapter="An adapter, a checkpoint or an output folder (default: what `train` made).",
    data="A file of held-out chats, in place of the run's own eval rows.",
    device="The default, auto, takes a GPU if the machine has one.",
    html="Write the page here (default: evaluation.html in the output folder).",
    rows="The most eval rows to try (default: 200).",
    tokens="The most tokens in an answer (default: twice the longest reference, from 64 to 512).",
    model="The base model, as a Hub name or a folder (default: the adapter's).",
    chat_template=CHAT_TEMPLATE_HELP,
)
def evaluate(
    project: Project,
    python: str | None = None,
    adapter: str | None = None,
    device: str = "auto",
    html: str | None = None,
    rows: str | None = None,
    tokens: str | None = None,
    json: bool = False,
    model: str | None = None,
    chat_template: str | None = None,
    data: str | None = None,
) -> None:
    """Is the tuned model better than its base, on the eval set?"""
    from gpuready.facts import Facts, Options
    from gpuready.repair.setup import choose_device
    from gpuready.training import evaluate as evaluation

    limits = evaluation.Limits(
        whole_number("rows", rows) if rows else evaluation.DEFAULT_ROWS,
        whole_number("tokens", tokens) if tokens else None,
    )
    device = choose_device(project, choice("device", device, ("auto", "cuda", "cpu")))
    result = evaluation.evaluate(
        Facts(project, Options(python=python, device=device)),
        limits,
        Path(adapter).expanduser().absolute() if adapter else None,
        Path(html).expanduser().absolute() if html else None,
        model=model,
        chat_template=chat_template,
        data=Path(data).expanduser().absolute() if data else None,
    )
    show_result(result.describe(), result.to_json(), json=json)


TASKS = (evaluate,)
