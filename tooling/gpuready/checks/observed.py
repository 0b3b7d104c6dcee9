"""The rehearsal's real batches, and its result. They overrule what was read from the files."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from gpuready.base.console import plural
from gpuready.checks.end_tokens import untrained_end_tokens
from gpuready.checks.framework import check
from gpuready.checks.row_faults import MOST_LOST
from gpuready.data.scan import DataScan, Totals
from gpuready.findings import Finding, Place, failed, not_applicable, passed, skipped, warned
from gpuready.model.files import ModelFiles
from gpuready.observe.observation import Observation
from gpuready.plan.edits import more_steps
from gpuready.plan.run_plan import RunPlan
from gpuready.trainers.command.settings import place_of
from gpuready.trainers.trainer import Trainer
from gpuready.workers.messages.observer import Batches, Training

_SHOWN_BY_BATCHES = (
    "model.template",
    "data.files",
    "data.rows",
    "data.template",
    "data.tokens",
    "data.split",
)


def measured(data: DataScan, findings: Sequence[Finding]) -> tuple[Totals | None, Counter[int]]:
    """The totals and the sequences' lengths: the real ones if all were seen, or else the scan's."""
    for finding in findings:
        if lengths := finding.figures.get("lengths"):
            return Totals(**finding.figures["data"]), Counter(lengths)
    return data.totals, data.sequences if data.totals else Counter()


@check("data.batches", title="The trainer's real batches have answers to learn, and their ends")
def batches(
    observation: Observation,
    training: Training,
    data: DataScan,
    plan: RunPlan,
    model: ModelFiles,
    trainer: Trainer,
) -> Iterator[Finding]:
    real = training["batches"]
    if not real["examples"]:
        yield not_applicable("its batches have no input_ids")
        return
    tokens = sum(length * count for length, count in real["lengths"].items())
    is_whole = real["share"] == 1 and "rows_read" not in observation.record
    fine = f"{'' if is_whole else 'a sample of '}{plural(real['examples'], 'example')}"
    fine += f": {tokens:,} tokens and {real['padding']:,} of padding"
    fine += "" if real["trained_tokens"] is None else f"; {real['trained_tokens']:,} are trained"
    first, *rest = [
        *filter(None, [beyond_embedding(training)]),
        *_label_faults(training, data, plan, trainer),
        *untrained_end_tokens(data, plan, model, offline=False, real=real["end_tokens"]),
    ] or [passed(fine)]
    if data.totals is None or (is_whole and not data.totals.exact and plan.method != "grpo"):
        scale = 1 / (real["share"] or 1)
        lengths = {length: round(count * scale) for length, count in real["lengths"].items()}
        totals = replace(_totals(real, lengths, data.totals, plan), exact=is_whole)
        first = replace(first, figures={"data": asdict(totals), "lengths": lengths})
        if observation.world_size == plan.hardware.world_size and "steps" in training:
            first = replace(first, figures={**first.figures, "steps": training["steps"]})
    yield from (first, *rest)


def _totals(
    real: Batches, lengths: dict[int, int], scanned: Totals | None, plan: RunPlan
) -> Totals:
    scale = 1 / (real["share"] or 1)
    return Totals(
        rows=round(real["examples"] * scale) // plan.sequences_a_row,
        dropped=scanned.dropped if scanned else 0,
        tokens=sum(length * count for length, count in lengths.items()),
        trained_tokens=round((real["trained_tokens"] or 0) * scale),
        sequences=sum(lengths.values()) // plan.sequences_a_row,
        longest=max(real["widths"]),
        eval_rows=scanned.eval_rows if scanned else 0,
        complete=True,
        exact=True,
    )


def beyond_embedding(training: Training) -> Finding | None:
    real, lines = training["batches"], training["lines"]
    if not real["unembedded"]:
        return None
    tokens, rows = ", ".join(real["unembedded"]), real["embedding_rows"]
    detail = f"the batches use {tokens}, for which the embedding of {rows:,} rows has none"
    fix = "remove that token from the rows"
    if "model" in lines:  # the user's own code loads it
        fix = "call model.resize_token_embeddings(len(tokenizer)) after adding tokens"
    return failed("model.vocab-mismatch", detail, fix, _lines(training, "add_tokens"))


def _lines(training: Training, name: str) -> tuple[Place, ...]:
    """Where the user's own code made that thing, if it did."""
    return (place_of(line),) if (line := training["lines"].get(name)) else ()


def _label_faults(
    training: Training, data: DataScan, plan: RunPlan, trainer: Trainer
) -> Iterator[Finding]:
    real, length = training["batches"], plan.max_seq_length
    examples, inspect = real["examples"], trainer.project.command("inspect")
    if untrained := real["untrained"]:
        detail = f"{untrained:,} of {plural(examples, 'real example')} train nothing"
        detail += ": every label is -100"
        fix = f"see what is masked with `{inspect}`, or raise {length.key}"
        report = failed if untrained > MOST_LOST * examples else warned
        where = _lines(training, "response_part") or length.where
        yield report("run.nothing-learnt", detail, fix, where)
    if not 0 < real["unended"] == examples - untrained or plan.method == "pretrain":
        return
    never = "so the model never learns to stop"
    if any(scan.template for scan in data.training):
        if real["earlier_ends"] and max(real["widths"]) >= data.limit:
            return  # long chats are cut, and their earlier answers still end
        setting = trainer.setting_for("template") or length
        fix = (
            f"set {setting.key} to a template that ends each answer with one, or raise {length.key}"
        )
        yield failed(
            "data.no-eos",
            f"no real example ends in a trained end token, {never}",
            fix,
            setting.where,
        )
    elif training["values"].get("is_causal") and len(real["lengths"]) > 1:
        # These are not known to be chats, and plain text may be meant to go on.
        masks = real["pads_with_eos"] and real["masked_ends"]
        detail = f"no real example ends in {real['eos']}, {never}"
        fix = "add tokenizer.eos_token to the end of each text"
        if masks:
            detail = f"{real['eos']} is also the pad token, and its label is masked, {never}"
        if real["pads_with_eos"]:
            pad = "use another pad token, or mask the labels by attention_mask"
            fix = pad if masks else f"{fix}; then {pad}"
        yield warned("data.no-eos", detail, fix, _lines(training, "data_collator"))


@check(
    "run.result",
    title="The run learns, and what it saves loads on the base model",
    after=["data.batches"],
)
def result(training: Training, data: DataScan, plan: RunPlan, trainer: Trainer) -> list[Finding]:
    if "saved" not in training:
        return [skipped("the rehearsal did not reach the end")]
    faults = [*_learning_faults(training, plan, trainer)]
    if not any(fault.blocks() for fault in faults):
        faults += _save_faults(training, data, plan, trainer)
    if training["saved"].get("is_unread"):
        return faults or [
            passed("the loss is finite and the weights move; what it saves was not loaded")
        ]
    return faults or [
        passed("the loss is finite, and what is saved loads and holds the trained weights")
    ]


def _learning_faults(training: Training, plan: RunPlan, trainer: Trainer) -> Iterator[Finding]:
    losses, rate = training["losses"], plan.learning_rate
    if not all(map(math.isfinite, losses)):
        detail = (
            f"on a small copy of the model, the losses are {', '.join(f'{n:.3g}' for n in losses)}"
        )
        own = training["values"]["has_own_loss"]
        yield failed(
            "run.diverged", detail, "correct the loss" if own else f"lower {rate.key}", rate.where
        )
    elif "constant_rewards" in training:  # a random model earns none, and rightly learns nothing
        for name, line in training["constant_rewards"]:
            detail = (
                f"the reward function {name} gives the dataset's own answers the same score as junk"
            )
            fix = "call it on a right answer, and check the types and the format that it compares"
            yield warned("run.nothing-learnt", detail, fix, [place_of(line)])
    elif losses and not any(losses):
        fix = f"see what is trained with `{trainer.project.command('inspect')}`"
        yield failed("run.nothing-learnt", "the loss is zero at every step", fix)
    elif not training["has_moved"]:
        fix, where = more_steps(plan) if rate.value else f"set {rate.key} above 0", rate.where
        if training["values"].get("trained_dtypes") == []:
            fix = "set requires_grad on the weights that should train"
            if loading := _lines(training, "PeftModel.from_pretrained"):
                fix, where = "pass is_trainable=True where the adapter is loaded", loading
        elif _lines(training, "optimizer") and rate.value and training["steps"] > 1:
            fix = "give the optimizer the weights that the loss depends on"
        detail = f"no weight has changed after {plural(training['steps'], 'step')}"
        yield failed("run.nothing-learnt", detail, fix, where)


def _save_faults(
    training: Training, data: DataScan, plan: RunPlan, trainer: Trainer
) -> Iterator[Finding]:
    saved, where = training["saved"], plan.output_dir.where
    whole = plan.lora.modules_to_save if plan.lora else None
    if saved.get("is_unsaved"):  # it may be meant only to measure
        fix = "call trainer.save_model() or model.save_pretrained() after training"
        yield warned("run.bad-save", "the run saves no model", fix, where)
    elif saved.get("is_absent"):
        fix = "save checkpoints, and use the last one"
        yield failed(
            "run.bad-save", f"the run ends with no model in {plan.output_dir.key}", fix, where
        )
    if error := saved.get("error"):
        detail = f"what the run saves does not load on the plain base model: {error:.300}"
        yield failed(
            "run.bad-save", detail, "leave out the setting that changes the model's layers", where
        )
    if lost := saved.get("lost"):
        detail = (
            f"what the run saves lacks {plural(len(lost), 'trained tensor')}, such as {lost[0]}"
        )
        is_beside_adapter = saved.get("is_adapter") and not any("lora_" in name for name in lost)
        if _lines(training, "train") and not is_beside_adapter:
            fix, whole = "save the model that was trained, as trainer.save_model() does", None
        else:
            fix = f"name that layer in {whole.key}" if whole else "train that model with an adapter"
        yield failed("run.bad-save", detail, fix, whole.where if whole else where)
    if (count := saved.get("new_tokens")) and (setting := trainer.setting_for("new tokens")):
        detail = (
            f"{setting.key} changes the number of tokens by {count:+}, so the adapter does not load"
            " on the plain base model"
        )
        fix = "load it with AutoPeftModelForCausalLM, which resizes the embedding first"
        yield warned("run.bad-save", detail, fix, setting.where)
    is_chat = any(scan.template for scan in data.training)
    if is_chat and "unseen_prompt" in saved and (setting := trainer.setting_for("template")):
        detail = (
            f"the saved chat template asks for an answer with {saved['unseen_prompt']!r:.80},"
            " and no trained row does, so a server will prompt the model in another format"
        )
        names = " or ".join(saved.get("fitting_templates", [])[:3])
        yield warned(
            "run.bad-save",
            detail,
            f"set {setting.key} to {names or 'that of the model'}",
            setting.where,
        )


def overrule_scan(findings: Sequence[Finding]) -> list[Finding]:
    """The real batches answer what the scan of the files could not."""
    if not any(f.id == batches.id and (f.status != "skip" or not f.applies) for f in findings):
        return list(findings)

    def overruled(finding: Finding) -> Finding:
        if finding.status != "skip" or not finding.applies or finding.blocked_by:
            return finding
        if finding.id in _SHOWN_BY_BATCHES:
            return replace(
                finding, detail="data.batches has judged the real ones", fix=None, applies=False
            )
        return replace(finding, left_out=finding.left_out or finding.family == "data")

    return list(map(overruled, findings))
