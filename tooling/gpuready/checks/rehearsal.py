"""Does the run's own command reach its end, on a small copy of the model?"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from gpuready.base.commands import short_path
from gpuready.base.files import atomic_write
from gpuready.base.process import Command
from gpuready.checks.framework import check
from gpuready.facts.commands import Commands
from gpuready.facts.rehearsal import Rehearsal
from gpuready.findings import Finding, failed, passed, skipped, warned
from gpuready.observe.run import Observation
from gpuready.plan.edits import cause_of
from gpuready.plan.run_plan import RunPlan
from gpuready.trainers.trainer import Trainer
from gpuready.workers.messages.observer import Failure

# Errors that the rehearsal brings on itself, by their wording.
_OURS = {
    "the small copy of the model": r"size mismatch|shapes cannot be multiplied|must match the size",
    "the rehearsal's containment": r"Permission denied|Read-only file system|cross-device link"
    r"|Operation not permitted|Connect(ion)?Error|couldn't (connect|reach)|OfflineMode",
}
_NEEDS_A_GPU = re.compile(
    r"cuda|gpu|triton|nccl|flash.?att|deepspeed|vllm|bitsandbytes|No module named|ImportError"
    r"|PackageNotFound",
    re.IGNORECASE,
)
_SHOWN_STAGES = {
    "the first evaluation": "evaluates", "the first checkpoint": "saves", "resuming": "resumes",
    "the push": "pushes",
}  # fmt: skip


@check(
    "run.rehearsal",
    title="The run reaches its end on a small copy of the model",
    needs=["stack.works"],
    after=[
        "config.keys", "config.options", "config.gpu", "stack.model", "model.precision",
        "model.context", "model.targets", "model.settings", "model.template", "data.files",
        "data.rows", "data.template", "data.length", "data.tokens",
    ],
)  # fmt: skip
def runs(
    rehearsal: Rehearsal, trainer: Trainer, plan: RunPlan, commands: Commands
) -> Iterator[Finding]:
    if missing := trainer.missing(rehearsal.proofs.environment.packages):  # only with --for-gpu
        reason = f"a rehearsal needs {', '.join(missing)} on this machine too"
        yield skipped(reason, commands.install_missing(missing))
        return
    if (seen := rehearsal.observation) is None:
        yield skipped(f"{trainer.title} has no command for this run that we can rehearse")
        return
    record = seen.record
    figures = {
        "reached": [stage for stage in record["reached"] if stage != "starting"],
        "substituted": record["substituted"],
        "writes": seen.writes,
        "sends": seen.sends,
    }
    if record["stage"] == "the end" and not seen.ending:
        finding = _passed(seen, trainer, plan)
    else:
        finding = _stopped(seen, trainer, plan, commands)
    yield replace(finding, figures={"rehearsal": figures})
    if error := record.get("resume_error"):
        detail = f"the run could not be resumed from its first checkpoint: {error:.300}"
        yield warned("run.cannot-resume", detail, "rent a machine that will not be pre-empted")


def _passed(seen: Observation, trainer: Trainer, plan: RunPlan) -> Finding:
    record = seen.record
    done = [
        "trains",
        *(verb for stage, verb in _SHOWN_STAGES.items() if stage in record["reached"]),
    ]
    gist = f"{trainer.title} {', '.join(done)} and ends, on a {record['layers']}-layer copy"
    detail = f"{gist} on {plan.hardware.local_device}"
    if seen.world_size > 1:
        detail += f", as one of {seen.world_size} processes"
    if read := record.get("rows_read"):
        detail += f", with the first {read[0]:,} of {read[1]:,} rows"
    if record["substituted"]:
        detail += f", without {', '.join(record['substituted'])}"
    return passed(detail, gist=gist)


def _stopped(seen: Observation, trainer: Trainer, plan: RunPlan, commands: Commands) -> Finding:
    record, log = seen.record, trainer.project.state() / "rehearsal.log"
    atomic_write(log, seen.output)
    see_log = f"see its whole output in {short_path(log)}"
    at = f"step {record['step']:,} of {record['steps']:,}" if "step" in record else None
    stage = f"{record['stage']} ({at})" if at else record["stage"]
    if (failure := record.get("failure")) is None:
        if not seen.ending:
            return skipped(f"{trainer.title} ended at {stage}, and never started to train")
        last_words = seen.output.strip().rpartition("\n")[2]
        reason = f"{trainer.title} {seen.ending} at {stage}: {last_words:.300}"
        # Without an exception, only a refusal of its arguments is surely the run's own.
        is_refusal = "error:" in last_words and record["stage"] == "starting"
        return (
            failed("run.rehearsal-failed", reason, see_log)
            if is_refusal
            else skipped(reason, see_log)
        )
    said = " ".join(failure["message"].split())
    if cause := _fault_of_the_rehearsal(failure, seen, plan):
        reason = f"could not rehearse past {stage}, for {cause}: {said:.200} at {failure['place']}"
        return skipped(reason, see_log)
    code, fix, where = cause_of(said, failure["error"], plan)
    if failure["error"]["code"]:
        return failed(code or "run.rehearsal-failed", failure["error"]["text"], fix, where)
    named = trainer.places_of(said)
    if code and code.startswith("torch."):
        fix = commands.ours("fix-torch")
    elif code == "stack.incompatible":
        fix = commands.install_tested_set()
    elif fix is None and named:
        fix = f"correct {' or '.join(named)}, as that message says"
    return failed(
        code or "run.rehearsal-failed",
        f"{trainer.title} stops at {stage}: {said:.400}",
        f"{fix}; {see_log}" if fix and not isinstance(fix, Command) else fix or see_log,
        where or [place for places in named.values() for place in places],
    )


def _fault_of_the_rehearsal(failure: Failure, seen: Observation, plan: RunPlan) -> str | None:
    """What caused it, if that may not be there in the real run."""
    message = failure["message"]
    if failure["error"]["code"]:
        return None
    if failure["is_ours"]:
        return "a limit of the observer"
    if seen.refused:
        return f"a download that it does without ({seen.refused[0]})"
    if plan.hardware.is_elsewhere and _NEEDS_A_GPU.search(f"{message} {failure['place']}"):
        return "want of the GPU machine"
    if "rows_read" in seen.record and re.search("test_size|out of (range|bounds)", message):
        return "reading only a part of the data"
    return next((cause for cause, words in _OURS.items() if re.search(words, message)), None)
