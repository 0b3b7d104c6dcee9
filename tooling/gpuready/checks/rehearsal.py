"""Do the real libraries take the real settings, and does a small copy of the model train?"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gpuready.checks.framework import check
from gpuready.checks.stack import lacking
from gpuready.facts.commands import Commands
from gpuready.findings import Finding, failed, skipped
from gpuready.machine.proofs import Proofs
from gpuready.plan.edits import cause_of
from gpuready.plan.run_plan import RunPlan
from gpuready.trainers.trainer import Trainer
from gpuready.workers.client import Reply

if TYPE_CHECKING:
    from gpuready.data.scan import DataScan


@check(
    "run.rehearsal",
    title="The trainer trains a small copy of the model",
    needs=["stack.works", "model.files"],
    after=[
        "config.keys", "config.options", "config.gpu", "stack.model", "model.precision",
        "model.context", "model.targets", "model.settings", "model.template", "data.files",
        "data.rows", "data.template", "data.length", "data.tokens",
    ],
)  # fmt: skip
def runs(
    trainer: Trainer, plan: RunPlan, data: DataScan, proofs: Proofs, commands: Commands
) -> Finding:
    if missing := lacking(trainer, plan, proofs.environment.packages):  # as it may for --for-gpu
        reason = f"a rehearsal needs {', '.join(missing)} on this machine too"
        return skipped(reason, commands.install_missing(missing))
    outcome = trainer.rehearse(plan, data, proofs)
    return outcome if isinstance(outcome, Finding) else _failure(outcome, plan, commands)


def _failure(reply: Reply[Any], plan: RunPlan, commands: Commands) -> Finding:
    """The real run would fail as this worker did."""
    problem = str(reply.problem)
    code, fix, where = cause_of(problem, reply.error, plan)
    if code and code.startswith("torch."):
        fix = commands.ours("fix-torch")
    elif code == "stack.missing":
        fix = f"install the package that this names: `{commands.install('NAME')}`"
    elif code == "stack.incompatible":
        fix = commands.install_tested_set()
    elif fix is None:
        fix = "correct the setting that this names, in the config or the model's config.json"
        fix += "" if commands.has_tested_set() else f", or run `{commands.install_tested_set()}`"
    is_diagnosed = reply.error and reply.error["code"]
    detail = problem if is_diagnosed else f"{reply.stage} fails: {problem}"
    return failed(code or "run.rehearsal-failed", detail, fix, where)
