"""Do the real libraries take the real settings, and does a small copy of the model train?"""

from __future__ import annotations

import os
import platform
from typing import Any

from gpuready.base.console import say
from gpuready.checks.cache import call_cached
from gpuready.checks.commands import command_for, has_tested_set, install_tested_set
from gpuready.checks.framework import check
from gpuready.facts import Facts
from gpuready.findings import Finding, failed, passed, skipped
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import Setting
from gpuready.workers import client
from gpuready.workers.messages.training import REHEARSAL, RehearsalRequest

# These change from one command or login to the next. Any other variable may steer a library.
_SHELL_VARIABLES = (
    "_", "PWD", "OLDPWD", "SHLVL", "TERM", "COLUMNS", "LINES", "SSH_", "TMUX", "XDG_SESSION",
)  # fmt: skip


@check(
    "run.rehearsal",
    title="A small copy of the model trains, saves and resumes",
    needs=["stack.works", "model.template", "data.files"],
    after=[
        "config.gpu",
        "model.precision",
        "model.context",
        "model.targets",
        "data.rows",
        "data.template",
        "data.length",
        "data.tokens",
    ],
)
def runs(facts: Facts) -> Finding:
    from gpuready.plan.jobs import training_job

    job, hardware = training_job(facts.plan, facts.inputs), facts.plan.hardware.first(1)
    weights = facts.model.weights
    request: RehearsalRequest = {"job": job, "shapes": {} if weights.packed else weights.shapes}
    reply = call_cached(
        facts,
        REHEARSAL,
        request,
        depends_on=[facts.model.config, circumstances(hardware)],
        env=hardware.variables,
        announce=lambda: say("Rehearsing the run on a small copy of the model..."),
    )
    if reply.problem:
        return worker_failure(facts, reply)
    if (layers := reply.result()["layers"]) is None:
        return skipped("the model loads and takes the adapter, but no small copy of it runs")
    return passed(
        f"a {layers}-layer copy trains in {job['model']['precision']} on the longest rows, saves"
        " and resumes",
        gist=f"a {layers}-layer copy trains on the longest rows, saves and resumes",
    )


def circumstances(hardware: Hardware) -> list[object]:
    """What a rehearsal's result depends on, beside the run and the software."""
    driver = hardware.driver
    return [
        platform.uname(),
        driver and [driver.version, driver.cuda.version],
        [gpu.uuid for gpu in hardware.gpus],
        {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_SHELL_VARIABLES)
        },
    ]


def worker_failure(facts: Facts, reply: client.Reply[Any]) -> Finding:
    """The real run would fail as this worker did."""
    from gpuready.plan.edits import cause_of

    plan, problem = facts.plan, str(reply.problem)
    code, fix = cause_of(problem, reply.error, plan)
    diagnosed = reply.error and reply.error["code"]
    if code and code.startswith("torch."):
        fix = command_for(facts, "fix-torch")
    elif code == "stack.missing":
        fix = f"install the package that this names: `{facts.interpreter.pip_install('NAME')}`"
    elif code == "stack.incompatible":
        fix = install_tested_set(facts)
    elif fix is None:
        fix = "correct the setting that this names, in the recipe or the model's config.json"
        fix += "" if has_tested_set(facts) else f", or run `{install_tested_set(facts)}`"
    setting: dict[str, Setting[object]] = {"model.damaged": plan.base_model}
    setting |= {"model.unknown-target": plan.lora.targets} if plan.lora else {}
    return failed(
        code or "run.rehearsal-failed",
        problem if diagnosed else f"{reply.stage} fails: {problem}",
        fix,
        setting[code].where if code in setting else (),
    )
