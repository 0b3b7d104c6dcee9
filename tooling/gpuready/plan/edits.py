"""What to change when a worker of the run, or of its rehearsal, has failed."""

from __future__ import annotations

from typing import NamedTuple

from gpuready.findings.signatures import recognise
from gpuready.plan.memory import smaller_runs
from gpuready.plan.run_plan import RunPlan
from gpuready.workers.protocol import Error

_DOWNLOAD_AGAIN = "download or save the model again"


class Cause(NamedTuple):
    code: str | None
    fix: str | None  # None if only the caller can know one


def cause_of(problem: str, error: Error | None, plan: RunPlan) -> Cause:
    """The worker's own diagnosis, or else that of a known signature."""
    if error and error["code"]:
        return Cause(error["code"], error["fix"] or _remedy(error["code"], plan))
    if signature := recognise(problem):
        on_cpu = signature.code == "host.ram" and signature.role == "error" and not plan.gpus
        code = "run.out-of-memory" if on_cpu else signature.code
        return Cause(code, _remedy(code, plan) or signature.fix(plan.keys))
    return Cause(None, None)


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


def _remedy(code: str, plan: RunPlan) -> str | None:
    """For the codes whose remedy depends on what the plan has already."""
    in_fp16 = plan.precision.value == "float16"
    match code:
        case "run.diverged":
            lower = f"lower {plan.learning_rate.key}"
            return f"{lower}, or {instead_of_fp16(plan)}" if in_fp16 else lower
        case "run.out-of-memory":
            if smaller := next(smaller_runs(plan), None):
                return f"set {smaller.edits}"
            return f"lower {plan.max_seq_length.key}, or use a smaller model or more memory"
        case "run.too-few-steps":
            return more_steps(plan)
        case "config.no-gradients" if plan.lora:
            return f"name layers that the loss depends on in {plan.lora.targets.key}"
        case "config.unsupported-on-gpu" if in_fp16:
            return instead_of_fp16(plan)
        case "model.damaged":
            return _DOWNLOAD_AGAIN
    return None
