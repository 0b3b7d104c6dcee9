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
from gpuready.findings import Finding, failed, not_applicable, passed, warned
from gpuready.model.files import ModelFiles
from gpuready.observe.run import Observation
from gpuready.plan.edits import more_steps
from gpuready.plan.run_plan import RunPlan
from gpuready.trainers.trainer import Trainer
from gpuready.workers.messages.observer import Batches, Saved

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
    observation: Observation, data: DataScan, plan: RunPlan, model: ModelFiles, trainer: Trainer
) -> Iterator[Finding]:
    real = observation.record["batches"]
    if not real["examples"]:
        yield not_applicable("the trainer makes its own answers, so its batches have no tokens")
        return
    tokens = sum(length * count for length, count in real["lengths"].items())
    is_whole = real["is_whole"] and "rows_read" not in observation.record
    fine = f"{'' if is_whole else 'the first '}{plural(real['examples'], 'example')}"
    fine += f" have {tokens:,} tokens and {real['padding']:,} of padding"
    fine += "" if real["trained_tokens"] is None else f"; {real['trained_tokens']:,} are trained"
    first, *rest = [
        *_label_faults(real, data, plan, trainer),
        *untrained_end_tokens(data, plan, model, offline=False, real=real["end_tokens"]),
    ] or [passed(fine)]
    if is_whole and not (data.totals and data.totals.exact):
        totals = _totals(real, tokens, data.totals, plan)
        first = replace(first, figures={"data": asdict(totals), "lengths": real["lengths"]})
        if observation.world_size == plan.hardware.world_size:
            first = replace(first, figures={**first.figures, "steps": observation.record["steps"]})
    yield from (first, *rest)


def _totals(real: Batches, tokens: int, scanned: Totals | None, plan: RunPlan) -> Totals:
    return Totals(
        rows=real["examples"] // plan.sequences_a_row,
        dropped=scanned.dropped if scanned else 0,
        tokens=tokens,
        trained_tokens=real["trained_tokens"] or 0,
        sequences=sum(real["lengths"].values()) // plan.sequences_a_row,
        longest=max(real["lengths"]),
        eval_rows=scanned.eval_rows if scanned else 0,
        complete=True,
        exact=True,
    )


def _label_faults(
    real: Batches, data: DataScan, plan: RunPlan, trainer: Trainer
) -> Iterator[Finding]:
    examples, length = real["examples"], plan.max_seq_length
    if real["largest_id"] >= real["embedding_rows"]:
        token, rows = real["largest_id"], real["embedding_rows"]
        detail = f"the batches use token {token}, and the embedding has {rows:,} rows"
        yield failed("model.vocab-mismatch", detail, "remove that token from the rows")
    if untrained := real["untrained"]:
        detail = f"{untrained:,} of {plural(examples, 'real example')} have no trained token"
        fix = (
            f"see what is masked with `{trainer.project.command('inspect')}`, or raise {length.key}"
        )
        report = failed if untrained > MOST_LOST * examples else warned
        yield report("run.nothing-learnt", detail, fix, length.where)
    is_chat = any(scan.template for scan in data.training)
    if is_chat and plan.method != "pretrain" and 0 < real["unended"] == examples - untrained:
        setting = trainer.setting_for("template") or length
        detail = "no real example ends in a trained end token, so the model never learns to stop"
        fix = (
            f"set {setting.key} to a template that ends each answer with one, or raise {length.key}"
        )
        yield failed("data.no-eos", detail, fix, setting.where)


@check(
    "run.result",
    title="The run learns, and what it saves loads on the base model",
    after=["data.batches"],
)
def result(
    observation: Observation, data: DataScan, plan: RunPlan, trainer: Trainer
) -> list[Finding]:
    record = observation.record
    losses, steps = record.get("losses", []), record["steps"]
    if not all(map(math.isfinite, losses)):
        detail = (
            f"on a small copy of the model, the losses are {', '.join(f'{n:.3g}' for n in losses)}"
        )
        return [
            failed(
                "run.diverged", detail, f"lower {plan.learning_rate.key}", plan.learning_rate.where
            )
        ]
    # A random model earns no reward, so there it rightly learns nothing.
    if not record["learns_from_rewards"]:
        if not any(losses):
            fix = f"see what is trained with `{trainer.project.command('inspect')}`"
            return [failed("run.nothing-learnt", "the loss is zero at every step", fix)]
        if not record["has_moved"]:
            rate = plan.learning_rate
            fix = more_steps(plan) if rate.value else f"set {rate.key} above 0"
            detail = f"no weight has changed after {plural(steps, 'step')}"
            return [failed("run.nothing-learnt", detail, fix, rate.where)]
    return list(_save_faults(record["saved"], data, plan, trainer)) or [
        passed("the loss is finite, and what is saved loads and holds the trained weights")
    ]


def _save_faults(
    saved: Saved, data: DataScan, plan: RunPlan, trainer: Trainer
) -> Iterator[Finding]:
    where = plan.output_dir.where
    whole = plan.lora.modules_to_save if plan.lora else None
    if saved.get("is_absent"):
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
