"""Does the real trainer run on a miniature of the model?"""

from __future__ import annotations

import os
import platform

from gpuready.base.console import say
from gpuready.checks.cache import remembered
from gpuready.checks.facts import WORKER_TIMEOUT, Facts
from gpuready.checks.framework import check
from gpuready.checks.stack import install_tested_set
from gpuready.findings import Finding, failed, passed
from gpuready.workers import client
from gpuready.workers.protocol import Message

_INCOMPLETE = "IncompleteWeights: "
# What the libraries say, where that does not name a key of the recipe.
_REMEDIES = {
    "ParamWrapper does not work with lora_dropout": (
        "adapters on experts cannot have dropout: set lora.dropout to 0, or name only the"
        " attention layers in lora.target_modules"
    ),
    "trust_remote_code": "read the model's own code, and then set model.trust_remote_code to true",
    "does not recognize this architecture": "name another model, or upgrade transformers",
}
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
    from gpuready.model.layers import targeted

    lora, shapes = facts.recipe.lora, facts.model.weights.shapes
    job: Message = facts.training_job() | {"shapes": shapes}
    # A target may name layers that the miniature lacks, so only the kinds of layer are kept.
    matched = [name for names in targeted(lora, shapes).values() for name in names]
    if matched and "all-linear" not in lora.target_modules:
        job["recipe"]["lora"]["target_modules"] = sorted(
            {name.rpartition(".")[2] for name in matched}
        )
    machine = [
        platform.uname(),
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
            env=facts.training_variables(torchrun=False),
        )

    messages, problem = remembered(facts, [job, facts.model.config, machine, settings], ask)
    if problem and problem.startswith(_INCOMPLETE):
        fix = "use the config.json that came with these weights, or download the model again"
        where = facts.recipe_place("model.base_model")
        return failed("model.damaged", problem.removeprefix(_INCOMPLETE), fix, where)
    if problem:
        stage = messages[-1]["stage"] if messages else "starting"
        fix = f"correct the setting that this names, or run `{install_tested_set(facts)}`"
        fix = next((remedy for text, remedy in _REMEDIES.items() if text in problem), fix)
        return failed("run.rehearsal-failed", f"{stage} fails: {problem}", fix)
    return passed(
        f"a two-layer copy trains in {job['precision']} on the longest rows, saves and resumes"
    )
