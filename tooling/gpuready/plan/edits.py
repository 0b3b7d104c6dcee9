"""The one place that turns a finding's code into an edit of the run's own file."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpuready.findings import Place
from gpuready.findings.codes import CODES
from gpuready.findings.logs import cause_in
from gpuready.findings.signatures import UNKNOWN, recognise
from gpuready.findings.signatures.frames import last_own
from gpuready.plan.run_plan import RunPlan
from gpuready.plan.smaller import smaller_runs
from gpuready.workers.protocol import Error


class Edit(NamedTuple):
    text: str
    where: tuple[Place, ...] = ()  # the lines that it changes


class Cause(NamedTuple):
    code: str | None
    fix: str | None  # None if only the caller can know one
    where: tuple[Place, ...] = ()


def edit_for(
    code: str, plan: RunPlan, may_fit: Callable[[RunPlan], bool] = lambda _: True
) -> Edit | None:
    """A change that the file has not made yet. `may_fit` rules out those that are too small."""
    in_fp16, length = plan.precision.value == "float16", plan.max_seq_length
    match code:
        case "run.diverged":
            rate = plan.learning_rate
            lower = f"lower {rate.key} from {rate.value:g}"
            return Edit(f"{instead_of_fp16(plan)}, or {lower}" if in_fp16 else lower, rate.where)
        case "run.out-of-memory":
            runs = smaller_runs(plan)
            if smaller := next((run for run in runs if may_fit(run.plan)), None):
                return Edit(f"set {smaller.edits}", plan.batch_size.where)
            fix = f"use more memory, or a smaller model in {plan.base_model.key}"
            return Edit(fix, plan.base_model.where)
        case "run.too-few-steps":
            return Edit(more_steps(plan))
        case "config.no-gradients" if plan.lora:
            targets = plan.lora.targets
            return Edit(f"name layers that the loss depends on in {targets.key}", targets.where)
        case "config.unsupported-on-gpu" if edit := _for_older_gpu(plan):
            return edit
        case "config.mixed-dtypes" | "config.unsupported-on-gpu" if in_fp16:
            return Edit(instead_of_fp16(plan), plan.precision.where)
        case "data.truncated" if length.value:
            advice = f"raise {length.key} above {length.value}; `gpuready preflight` says how far"
            return Edit(advice, length.where)
        case "model.damaged":
            return Edit("download or save the model again", plan.base_model.where)
    return None


def cause_of(problem: str, error: Error | None, plan: RunPlan | None) -> Cause:
    """For a worker that failed: its own diagnosis, or else that of its message or traceback."""
    if error and plan and (code := error["code"]):
        edit = edit_for(code, plan)
        where = plan.lora.targets.where if plan.lora and code == "model.unknown-target" else ()
        return Cause(
            code, error["fix"] or (edit.text if edit else None), edit.where if edit else where
        )
    found = cause_in(problem) if 'File "' in problem else None
    signature = found.signature if found else recognise(problem)
    own = last_own(found.root.frames) if found else None
    where = (Place.of(Path(own.file), own.line),) if own else ()
    if not signature or signature.code == UNKNOWN:
        return Cause(None, None, where)
    on_cpu = signature.code == "host.ram" and signature.role == "error" and plan and not plan.gpus
    code = "run.out-of-memory" if on_cpu else signature.code
    if plan and (edit := edit_for(code, plan)):
        return Cause(code, edit.text, edit.where or where)
    return Cause(code, signature.fix(plan.keys if plan else None) or CODES[code].remedy, where)


def instead_of_fp16(plan: RunPlan) -> str:
    if plan.hardware.has_bf16:
        return f"set {plan.edits.bfloat16}"
    return f"set {plan.edits.float32} to train in float32, or use a GPU that has bf16"


def more_steps(plan: RunPlan) -> str:
    if plan.schedule.max_steps.value:
        return f"raise {plan.schedule.max_steps.key}"
    per_step = (plan.gradient_accumulation_steps, plan.batch_size)
    lower = next((f", or lower {setting.key}" for setting in per_step if setting.value > 1), "")
    return f"raise {plan.schedule.epochs.key}{lower}"


def _for_older_gpu(plan: RunPlan) -> Edit | None:
    edits = []
    if plan.precision.value == "bfloat16":
        edits.append(Edit(plan.edits.float16, plan.precision.where))
    if "flash" in (plan.attention.value or ""):
        edits.append(Edit(plan.edits.sdpa, plan.attention.where))
    where = tuple(place for edit in edits for place in edit.where)
    return Edit(f"set {' and '.join(edit.text for edit in edits)}", where) if edits else None
