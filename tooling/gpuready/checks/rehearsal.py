"""Does the real trainer run on a miniature of the model?"""

from __future__ import annotations

import os

from gpuready.checks.facts import WORKER_TIMEOUT, Facts
from gpuready.checks.framework import check
from gpuready.checks.remembered import remembered
from gpuready.checks.stack import install_tested_set
from gpuready.console import say
from gpuready.findings import Finding, failed, passed
from gpuready.workers import client

_SETTINGS_PREFIXES = ("CUDA", "LD_", "BNB_", "PYTORCH_", "TORCH_", "TRITON_", "ACCELERATE_", "CC")


@check(
    "run.rehearsal",
    needs=["stack.works", "model.template", "data.files"],
    after=[
        "config.gpu",
        "model.context",
        "model.targets",
        "data.rows",
        "data.template",
        "data.length",
        "data.tokens",
    ],
)
def runs(facts: Facts) -> Finding:
    from gpuready.job.request import one_gpu
    from gpuready.model.layers import targeted

    job, lora = facts.training_job(), facts.recipe.lora
    # A target may name layers that the miniature lacks, so only the kinds of layer are kept.
    matched = [
        name for names in targeted(lora, facts.model.weights.shapes).values() for name in names
    ]
    if matched and "all-linear" not in lora.target_modules:
        job["recipe"]["lora"]["target_modules"] = sorted(
            {name.rpartition(".")[2] for name in matched}
        )
    machine = [
        os.uname(),
        facts.on_gpu
        and (facts.driver.version, facts.driver.cuda.version, [g.uuid for g in facts.gpus]),
    ]
    settings = {
        name: value for name, value in os.environ.items() if name.startswith(_SETTINGS_PREFIXES)
    }

    def ask() -> client.Reply:
        say("Rehearsing the run on a two-layer copy of the model...")
        return client.call(
            facts.interpreter.executable,
            "training.rehearse",
            job,
            timeout=WORKER_TIMEOUT,
            env=one_gpu(),
        )

    messages, problem = remembered(facts, [job, facts.model.config, machine, settings], ask)
    if problem:
        stage = messages[-1]["stage"] if messages else "starting"
        fix = f"correct the setting that this names, or run `{install_tested_set(facts)}`"
        return failed("run.rehearsal-failed", f"{stage} fails: {problem}", fix)
    return passed(
        f"a two-layer copy trains in {job['precision']} on the longest rows, saves and resumes"
    )
