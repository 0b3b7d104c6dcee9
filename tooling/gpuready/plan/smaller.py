"""The changes that make a run need less memory. All keep the rows of an optimizer step."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpuready.findings import Place
from gpuready.model.layers import ALL_LINEAR
from gpuready.plan.run_plan import Lora, RunPlan, Setting

# What `Edits.lora` asks for.
_USUAL_LORA = Lora(
    rank=Setting(16, ""),
    alpha=Setting(32.0, ""),
    dropout=Setting(0.05, ""),
    targets=Setting(ALL_LINEAR, ""),
)
_SHORTEST_USEFUL_ROW = 128
_ARGMAX = "preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1)"


class Change(NamedTuple):
    name: str
    aims_at: tuple[str, ...]  # parts of the memory
    loss: int = 0  # 0 leaves the result as it was; the higher, the more it changes
    caveat: str = ""


HALF = Change("half", ("weights", "gradients", "optimizer"))
SDPA = Change("sdpa", ("activations",))
CHECKPOINTING = Change("checkpointing", ("activations",))
FUSED = Change("fused", ("logits",), caveat="it takes the package liger-kernel")
BATCH = Change("batch", ("activations",))
EVAL_BATCH = Change("eval batch", ("activations", "logits"))
ARGMAX = Change("argmax", ("predictions",), caveat="compute_metrics then gets token ids")
OPTIMIZER = Change("optimizer", ("optimizer", "update"), 1, "it takes the package bitsandbytes")
FOUR_BIT = Change("4-bit", ("weights",), 1)
EXPERTS = Change("experts", ("weights",), 1)
LORA = Change("lora", ("gradients", "optimizer", "update"), 2)
SHORTER = Change("shorter", ("activations", "logits"), 3)


@dataclass(frozen=True)
class SmallerRun:
    plan: RunPlan
    changes: frozenset[Change] = frozenset()
    lines: tuple[str, ...] = ()
    where: tuple[Place, ...] = ()
    length: int | None = None  # if its rows are cut shorter

    @property
    def edits(self) -> str:
        """The lines to set for it."""
        last_of_each_key = {re.split("[:=]", line)[0]: line for line in self.lines}
        return " and ".join(last_of_each_key.values())

    @property
    def loss(self) -> int:
        return max((change.loss for change in self.changes), default=0)

    def then(
        self, change: Change, edit: str, plan: RunPlan, where: tuple[Place, ...] = ()
    ) -> SmallerRun:
        lines = (*self.lines, *edit.split(" and "))
        return SmallerRun(plan, self.changes | {change}, lines, self.where + where, self.length)


def rungs(plan: RunPlan, has_experts: bool = False) -> Iterator[SmallerRun]:
    """The run, and then with ever more of the changes that each take a trace of their own."""
    yield (run := SmallerRun(plan))
    edits = plan.edits
    if edits.half_weights and plan.weights_dtype == "float32" and plan.hardware.has_bf16:
        quantization = replace(plan.quantization, compute_dtype=plan.precision)
        plan = replace(plan, weights_dtype="bfloat16", quantization=quantization)
        yield (run := run.then(HALF, edits.half_weights, plan))
    if plan.attention.value == "eager" and edits.sdpa and not plan.eager_families:
        plan = replace(plan, attention=plan.attention.to("sdpa"))
        yield (run := run.then(SDPA, edits.sdpa, plan, plan.attention.where))
    if not (setting := plan.gradient_checkpointing).value and edits.checkpointing:
        plan = replace(plan, gradient_checkpointing=setting.to(True))
        yield (run := run.then(CHECKPOINTING, edits.checkpointing, plan, setting.where))
    if plan.lora is None and edits.lora and not plan.other_adapter:
        plan = replace(plan, lora=_USUAL_LORA, trained_names=None)
        yield (run := run.then(LORA, edits.lora, plan))
    if plan.lora and (bits := plan.quantization.bits).value != 4 and edits.four_bit:
        plan = replace(plan, quantization=replace(plan.quantization, bits=bits.to(4)))
        yield (run := run.then(FOUR_BIT, edits.four_bit, plan, bits.where))
    if plan.lora and has_experts and edits.quantized_experts and not plan.quantizes_experts:
        plan = replace(plan, quantizes_experts=True, upcasts=None)
        yield run.then(EXPERTS, edits.quantized_experts, plan)


def _smaller_batches(run: SmallerRun) -> Iterator[SmallerRun]:
    plan = run.plan
    batch, steps = plan.batch_size, plan.gradient_accumulation_steps
    rows, size = batch.value * steps.value, batch.value
    while size > 1 and batch.key and steps.key:
        size = max(n for n in range(1, size // 2 + 1) if rows % n == 0)
        edit = f"{plan.edits.assign(batch, size)} and {plan.edits.assign(steps, rows // size)}"
        smaller = plan.with_batch(size)
        if plan.evaluation and plan.evaluation.batch_size.key == batch.key:
            evaluation = replace(plan.evaluation, batch_size=smaller.batch_size)
            smaller = replace(smaller, evaluation=evaluation)
        yield run.then(BATCH, edit, smaller, batch.where)


def _fused(run: SmallerRun) -> Iterator[SmallerRun]:
    plan = run.plan
    if plan.edits.fused_loss and plan.gpus and not (plan.chunked_loss or plan.uses_unsloth):
        yield run.then(FUSED, plan.edits.fused_loss, replace(plan, chunked_loss=True))


def _small_optimizer(run: SmallerRun) -> Iterator[SmallerRun]:
    plan, optimizer = run.plan, run.plan.optimizer
    is_plain = optimizer.value.startswith("adamw_torch") and "bit" not in optimizer.value
    if plan.edits.small_optimizer and is_plain and plan.gpus and not (plan.lora or plan.sharding):
        smaller = replace(plan, optimizer=optimizer.to("adamw_8bit"))
        yield run.then(OPTIMIZER, plan.edits.small_optimizer, smaller, optimizer.where)


def combinations(run: SmallerRun) -> list[SmallerRun]:
    """With and without each change that one trace answers for. The last is the smallest."""
    runs = [run]
    for change in (_small_optimizer, _fused, _smaller_batches):
        runs = [each for known in runs for each in (known, *change(known))]
    return runs


def smaller_evaluations(run: SmallerRun) -> Iterator[SmallerRun]:
    """The run itself comes first."""
    plan, evaluation = run.plan, run.plan.evaluation
    if evaluation is None:
        yield run
        return
    starts = [run]
    if evaluation.keeps_logits and evaluation.kept_bytes_a_token is None:
        reduced = replace(plan, evaluation=replace(evaluation, kept_bytes_a_token=8))
        starts.append(run.then(ARGMAX, _ARGMAX, reduced, evaluation.keeps_logits.where))
    for start in starts:
        yield start
        batch, size = evaluation.batch_size, evaluation.batch_size.value
        while (size := size // 2) and batch.key != plan.batch_size.key:
            assert start.plan.evaluation
            smaller = replace(
                plan, evaluation=replace(start.plan.evaluation, batch_size=batch.to(size))
            )
            yield start.then(EVAL_BATCH, plan.edits.assign(batch, size), smaller, batch.where)


def shorter_rows(
    run: SmallerRun, length: int, shortest: int = _SHORTEST_USEFUL_ROW
) -> Iterator[SmallerRun]:
    limit = run.plan.max_seq_length
    while length > shortest and limit.key and not run.plan.generation:
        length = 1 << (length - 1).bit_length() - 1  # the power of two below it
        plan = replace(run.plan, max_seq_length=limit.to(length))
        if evaluation := plan.evaluation:
            cut = min(evaluation.length or length, length)
            plan = replace(plan, evaluation=replace(evaluation, length=cut))
        shorter = run.then(SHORTER, plan.edits.assign(limit, length), plan, limit.where)
        yield replace(shorter, length=length)


def smaller_runs(plan: RunPlan) -> Iterator[SmallerRun]:
    """Ever smaller runs, for when there is no trace to say which part is the largest."""
    _, *ladder = rungs(plan)
    harmless = [run for run in ladder if not run.loss]
    batches = list(_smaller_batches(harmless[-1] if harmless else SmallerRun(plan)))
    yield from (*harmless, *batches)
    lossy = [[run, *_smaller_batches(run)][-1] for run in ladder if run.loss]
    yield from lossy
    last = [SmallerRun(plan), *harmless, *batches, *lossy][-1]
    length = plan.max_seq_length.value or 0
    yield from shorter_rows(last, length, max(length // 2, 1))


def best_first(
    runs: list[SmallerRun], largest_part: str, may_use: Callable[[Change], bool] = lambda _: True
) -> list[SmallerRun]:
    """Those that change the result least, then those that aim at that part, then the shortest."""

    def rank(run: SmallerRun) -> tuple[int, bool, int, int]:
        misses = bool(run.changes) and not any(largest_part in c.aims_at for c in run.changes)
        return run.loss, misses, len(run.changes), -run.plan.batch_size.value

    return sorted((run for run in runs if all(map(may_use, run.changes))), key=rank)
