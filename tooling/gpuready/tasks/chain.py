"""The task that runs the others."""

from __future__ import annotations

import contextlib
import sys

from gpuready.base.system import LINUX
from gpuready.project import Project
from gpuready.report.output import show_result
from gpuready.tasks.common import ANY_CONFIG, choice, task


@task(
    name="all",
    takes=ANY_CONFIG,
    needs=LINUX,
    device="The default, auto, takes a GPU if the machine has one.",
    python="Adopt this environment, as `setup --python` does.",
    train="Also train and export, run the regressions on the tuned model, and evaluate it.",
    force="Set up, prepare and build again, even if nothing has changed.",
)
def run_all(
    project: Project,
    python: str | None = None,
    device: str = "auto",
    train: bool = False,
    force: bool = False,
    json: bool = False,
    verbose: bool = False,
) -> int:
    """Run the whole chain, stopping at the first failure.

    It sets up, prepares the data, runs the preflight, builds the engine and runs
    its regressions.
    """
    from gpuready.workflow.chain import Chain

    device = choice("device", device, ("auto", "cuda", "cpu"))
    chain = Chain(project, device=device, python=python, force=force, train=train, verbose=verbose)
    with contextlib.redirect_stdout(sys.stderr if json else sys.stdout):
        summary = chain.run()
    show_result(summary.describe(), summary.to_json(), json=json)
    return summary.exit_code


TASKS = (run_all,)
