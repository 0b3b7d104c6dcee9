"""What to do about a log's cause, in the keys of the run's own file if we have it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuready.base.console import say
from gpuready.base.errors import UserError
from gpuready.findings import Place
from gpuready.findings.codes import CODES
from gpuready.findings.logs.cause import Diagnosis
from gpuready.findings.signatures import UNKNOWN
from gpuready.project import Project

if TYPE_CHECKING:
    from gpuready.facts import Facts
    from gpuready.plan.run_plan import RunPlan, Setting

_EXPANDABLE = "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the run starts"
_WITHOUT_PLAN = {
    "run.out-of-memory": "turn on gradient checkpointing, use smaller batches with more"
    " accumulation, load the model in 4 bits or shorten the rows; `gpuready preflight` finds"
    " which would fit",
    "run.fragmented": _EXPANDABLE,
    "gpu.busy": "stop what `nvidia-smi` shows to be using the GPU; if those are this run's other"
    " ranks, put each on its LOCAL_RANK",
    UNKNOWN: "start from that line; `gpuready preflight` may find what led to it",
}


def remedy(diagnosis: Diagnosis, config: Project | None) -> tuple[str, tuple[Place, ...]]:
    """With the lines of the file that it would change."""
    keys = None
    try:
        if config:
            facts = _facts(diagnosis, config)
            if planned := _for_plan(diagnosis, facts):
                return planned
            keys = facts.plan.keys
    except UserError as error:  # the cause stands without it
        say(f"warning: the remedy is not in that file's keys: {error.message}")
    code, own = diagnosis.code, diagnosis.fix(keys)
    return own or _WITHOUT_PLAN.get(code) or CODES[code].remedy, ()


def _facts(diagnosis: Diagnosis, config: Project) -> Facts:
    """For a card like the one in the log, since this machine may be another."""
    from gpuready.facts import Facts, Options
    from gpuready.machine.gpu import Gpu

    old = diagnosis.code == "config.unsupported-on-gpu"
    total = int(diagnosis.memory.total) if diagnosis.memory else None
    card = Gpu(0, "GPU", capability=(7, 5) if old else (8, 0), total=total)
    return Facts(config, Options(device="cpu", for_gpu=card, quick=True))


def _for_plan(diagnosis: Diagnosis, facts: Facts) -> tuple[str, tuple[Place, ...]] | None:
    from gpuready.plan.edits import instead_of_fp16

    plan, in_fp16 = facts.plan, facts.plan.precision.value == "float16"
    match diagnosis.code:
        case "run.out-of-memory":
            return _less_memory(facts), plan.batch_size.where
        case "run.diverged":
            rate = plan.learning_rate
            lower = f"lower {rate.key} from {rate.value:g}"
            return f"{instead_of_fp16(plan)}, or {lower}" if in_fp16 else lower, rate.where
        case "config.mixed-dtypes" if in_fp16:
            return instead_of_fp16(plan), plan.precision.where
        case "config.unsupported-on-gpu":
            return _for_older_gpu(plan)
        case "data.truncated" if plan.max_seq_length.value:
            length = plan.max_seq_length
            advice = f"raise {length.key} above {length.value}; `gpuready preflight` says how far"
            return advice, length.where
        case "run.interrupted" if plan.trainer == "gpuready":
            return facts.project.command("train", "--resume"), ()
    return None


def _for_older_gpu(plan: RunPlan) -> tuple[str, tuple[Place, ...]] | None:
    edits: list[tuple[str, Setting[object]]] = []
    if plan.precision.value == "bfloat16":
        edits.append((plan.edits.float16, plan.precision))
    if "flash" in (plan.attention.value or ""):
        edits.append((plan.edits.sdpa, plan.attention))
    where = tuple(place for _, setting in edits for place in setting.where)
    return (f"set {' and '.join(text for text, _ in edits)}", where) if edits else None


def _less_memory(facts: Facts) -> str:
    """The first change that the file has not made yet, and with which the weights at least fit."""
    from gpuready.plan.memory import least_on_each_gpu, smaller_runs, tensor_budget

    plan, card = facts.plan, facts.options.for_gpu
    budget = tensor_budget(card.total) if card and card.total else float("inf")
    try:
        shapes = facts.model.weights.shapes
    except UserError:  # it is not on this machine
        shapes = {}
    length = plan.max_seq_length.value or 0
    for smaller in smaller_runs(plan, length, length // 2):
        if least_on_each_gpu(smaller.plan, shapes) < budget:
            return f"set {smaller.edits}; `{facts.project.command('preflight')}` says if that fits"
    return f"use a larger GPU, or a smaller model in {plan.base_model.key}"
