"""Can the run go on from its checkpoint, will it save a model, and can it push one?"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from gpuready.base.commands import short_path
from gpuready.base.console import plural
from gpuready.checks.framework import check
from gpuready.checks.steps import counted_steps
from gpuready.findings import Finding, failed, not_applicable, passed, skipped, warned
from gpuready.model.errors import Damaged
from gpuready.plan.checkpoints import Checkpoint, checkpoints_in, read_checkpoint
from gpuready.plan.estimate.pace import duration
from gpuready.plan.run_plan import Resuming, RunPlan
from gpuready.trainers.side_files import hub_home
from gpuready.trainers.trainer import Trainer

_CODE = "run.cannot-resume"
_MARGIN = 0.1  # of a number of steps that is an estimate
_MOST_LOST = 3600  # seconds of training


@check("run.resume", title="The run can go on from its checkpoint")
def resume(plan: RunPlan, trainer: Trainer, findings: Sequence[Finding]) -> Finding:
    if (resuming := plan.resuming) is None:
        return not_applicable("the config names no checkpoint")
    named, steps = resuming.checkpoint, counted_steps(plan, findings)
    if named.value is None:
        return _starts_afresh(plan, resuming, trainer)
    name = short_path(named.value)
    is_outside = not named.value.is_relative_to(Path.cwd())  # and so it is not copied there
    if plan.hardware.is_elsewhere and is_outside and not named.value.exists():
        return skipped(f"{name} is not here, and that machine will need it")
    afresh = "name another output_dir" + ("" if named.is_default else f" and remove {named.key}")
    try:
        checkpoint = _read(plan, named.value)
    except Damaged as error:
        fix = f"restore the checkpoint, or to start again {afresh}"
        if whole := _newest_whole(plan, named.value, named.value.parent, plan.output_dir.value):
            fix = f"set {resuming.key}: {short_path(whole[0])}, which is the newest whole one"
        elif named.key == "--resume":
            fix = "restore the checkpoint, or to start again leave out --resume"
        return failed(_CODE, f"the run cannot resume: {error.message}", fix, named.where)
    done, steps = checkpoint.global_step, _all_steps(plan, trainer, checkpoint, steps)
    left = None if steps is None else max(steps - done, 0)
    detail = f"the run resumes from {name}, at step {done:,}" + (f" of {steps:,}" if steps else "")
    finding = passed(detail)
    if left == 0:
        length = plan.schedule.max_steps if plan.schedule.max_steps.value else plan.schedule.epochs
        fix = f"raise {length.key}, or for a new run {afresh}"
        finding = failed(_CODE, f"{detail}, so it has no steps left", fix, named.where)
    elif not checkpoint.has_optimizer:
        detail += ", with no optimizer state, so the optimizer and the learning rate start again"
        finding = warned(_CODE, detail, f"accept that, or for a new run {afresh}", named.where)
    return replace(finding, figures={"steps_left": left})


def _read(plan: RunPlan, folder: Path) -> Checkpoint:
    return read_checkpoint(folder, plan.sharding.library.value if plan.sharding else None)


def _newest_whole(plan: RunPlan, *folders: Path) -> tuple[Path, Checkpoint] | None:
    for path in (path for folder in folders for path in checkpoints_in(folder)):
        with contextlib.suppress(Damaged):
            return path, _read(plan, path)
    return None


def _starts_afresh(plan: RunPlan, resuming: Resuming, trainer: Trainer) -> Finding:
    named = resuming.checkpoint
    if resuming.refusal and not named.is_default:
        detail = f"{named.key} is ignored, and the run starts again: {resuming.refusal}"
        return warned(_CODE, detail, f"remove {named.key} and name another output_dir", named.where)
    whole = None if resuming.refusal else _newest_whole(plan, plan.output_dir.value)
    if whole and whole[1].global_step < whole[1].max_steps:
        name, again = short_path(whole[0]), trainer.project.command("train", "--resume")
        detail = (
            f"the run starts again and writes over an unfinished one, which {name} could resume"
        )
        fix = f"set {resuming.key}: {name}, or run `{again}`, or name another output_dir"
        return warned("run.starts-again", detail, fix, plan.output_dir.where)
    return not_applicable("the run starts at its first step")


def _all_steps(plan: RunPlan, trainer: Trainer, saved: Checkpoint, steps: int | None) -> int | None:
    """The checkpoint's own number is better than an estimate that it agrees with."""
    if plan.schedule.max_steps.value:
        return steps
    has_same_epochs = saved.num_train_epochs == math.ceil(plan.schedule.epochs.value)
    if steps is None:
        return (saved.max_steps or None) if has_same_epochs else None
    totals = trainer.scan(plan).totals
    is_exact = totals and totals.exact and not plan.fills_rows
    agrees = has_same_epochs and abs(steps - saved.max_steps) <= math.ceil(_MARGIN * steps)
    return saved.max_steps if agrees and not is_exact else steps


@check("run.checkpoints", title="A pre-emption would lose little", unless_failed=["run.time"])
def checkpoints(plan: RunPlan, findings: Sequence[Finding]) -> Finding:
    saving, steps = plan.saving, counted_steps(plan, findings)
    every = saving.every
    if not saving.is_understood:
        return not_applicable("its checkpoints are not those of transformers' Trainer")
    figures = {name: value for finding in findings for name, value in finding.figures.items()}
    seconds = (figures.get("estimate") or {}).get("seconds")
    everything = "all of it" + (f", about {duration(seconds)}" if seconds else "")
    if plan.resuming and plan.resuming.refusal:
        detail = f"a pre-emption would lose {everything}: {plan.resuming.refusal}"
        return warned(_CODE, detail, "rent a machine that will not be pre-empted")
    if every.value is None:
        detail = f"the run saves no checkpoint, so a pre-emption would lose {everything}"
        fix = f"set {every.key}: {'steps' if 'strategy' in every.key else 100}"
        return warned(_CODE, detail, fix, every.where)
    if (only := saving.only_model) and only.value:
        detail = f"with {only.key}, a resumed run starts its optimizer and learning rate again"
        return warned(_CODE, detail, f"set {only.key}: false", only.where)
    if not (written := saving.written(steps, figures.get("epochs"))) or not steps:
        return not_applicable("the steps between its checkpoints are unknown")
    is_count = isinstance(every.value, int | float) and every.value >= 1
    apart = min(int(every.value), steps) if is_count else math.ceil(steps / written)
    lost = seconds and seconds * apart / steps
    detail = f"a pre-emption would lose up to {plural(apart, 'step')}"
    detail += f", about {duration(lost)}" if lost else ""
    if lost and lost > _MOST_LOST and apart > 1:
        often = max(int(apart * _MOST_LOST / 4 / lost), 1)
        fix = f"set {every.key}: {often}" if "steps" in every.key else f"save every {often} steps"
        return warned(_CODE, detail, fix, every.where)
    return passed(detail, gist=detail)


@check("run.save", title="A sharded run saves a model that loads")
def sharded_save(plan: RunPlan, trainer: Trainer) -> Finding:
    if (sharding := plan.sharding) is None:
        return not_applicable("the run is not sharded")
    saving, parts, is_fsdp = plan.saving, sharding.saves_parts, sharding.library.value == "fsdp"
    only_model = saving.only_model
    if only_model and only_model.value and (saving.loads_best or (parts and is_fsdp)):
        other = "load_best_model_at_end" if saving.loads_best else "a sharded state dict"
        detail = f"in a sharded run, transformers refuses {only_model.key} with {other}"
        return failed("config.bad-value", detail, f"set {only_model.key}: false", only_model.where)
    if parts and is_fsdp and sharding.gathers_at_end != "always":
        detail = "with FSDP's sharded state dict, the final save writes no weights"
        if saving.every.value is None:
            return failed("run.bad-save", f"{detail}, nor does any checkpoint", *parts)
        if sharding.gathers_at_end == "never":
            detail += "; `accelerate merge-weights` must make them from the last checkpoint"
            return warned("run.bad-save", detail, *parts)
    if parts and not is_fsdp and not (plan.lora and _gathers_adapters(trainer)):
        detail = "ZeRO-3 does not gather the weights, so the run saves no model that loads"
        if sharding.reads_own_save:
            return failed("run.bad-save", f"{detail}, and stops at its first save", *parts)
        return warned("run.bad-save", f"{detail} until zero_to_fp32.py has made one", *parts)
    return passed("by its settings, the run saves whole weights")


def _gathers_adapters(trainer: Trainer) -> bool:
    """Newer releases of transformers do so, whatever DeepSpeed's config says."""
    code = trainer.source and trainer.source.file("transformers/trainer.py")
    return not code or b"_zero3_consolidated_16bit_state_dict" in code.read_bytes()


@check("host.token", title="There is a token for pushing to the Hub")
def token(plan: RunPlan) -> Iterable[Finding]:
    if not plan.pushes:
        return [not_applicable("the run needs none")]
    fix = "run `hf auth login` or set HF_TOKEN, with a token that can write"
    if plan.hardware.is_elsewhere:
        keys = " and ".join(push.key for push in plan.pushes)
        return [skipped(f"that machine will need a Hub token for {keys}", f"there, {fix}")]
    file = Path(os.environ.get("HF_TOKEN_PATH", hub_home() / "token")).expanduser()
    variables = (os.environ.get(name, "") for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"))
    if any(map(str.strip, variables)) or (file.is_file() and file.read_bytes().strip()):
        return [passed("there is a Hub token; the Hub was not asked whether it can write")]
    return [
        failed(
            "host.no-token",
            f"{push.key} pushes to the Hub, and this machine is not logged in",
            f"{fix}, or remove {push.key}",
            push.where,
        )
        for push in plan.pushes
    ]
