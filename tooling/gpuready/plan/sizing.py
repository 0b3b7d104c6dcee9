"""The memory and time of one model's runs, and the search for those that fit."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from gpuready.machine.proofs import Proofs
from gpuready.model.files import ModelFiles
from gpuready.model.layers import Shapes, is_quantized_on_loading
from gpuready.plan import smaller
from gpuready.plan.estimate.pace import TimeEstimate
from gpuready.plan.estimate.published import published_pace
from gpuready.plan.estimate.work import Sequences, Size, Unknown, Work
from gpuready.plan.jobs import has_experts, traced_step
from gpuready.plan.memory import trained_parameters
from gpuready.plan.peak import Estimate, estimate
from gpuready.plan.precision import saved_bits
from gpuready.plan.run_plan import LIGER_FAMILIES, RunPlan
from gpuready.plan.smaller import SmallerRun
from gpuready.workers import client
from gpuready.workers.messages.memory import MEMORY_TRACE, Outcome, Step, TraceRequest

_AMPLE = 0.6  # of the free memory
_BYTES_IN_4_BITS = 0.516


class Rows(NamedTuple):
    """What memory and time depend on, of the data."""

    longest: int  # in training; 0 if that is unknown
    traced: int  # the longest anywhere, with what the run generates
    sequences: Sequences | None = None
    is_assumed: bool = False  # that every row is as long as the limit


class Fit(NamedTuple):
    run: SmallerRun
    memory: Estimate


class Sizing:
    def __init__(self, proofs: Callable[[], Proofs], model: Callable[[], ModelFiles]):
        self._proofs, self._model = proofs, model
        self._outcomes: dict[str, Outcome] = {}
        self._steps: dict[object, tuple[Step, str]] = {}

    @cached_property
    def model(self) -> ModelFiles:
        return self._model()

    def unmodelled(self, plan: RunPlan) -> list[str]:
        unknown = [
            str(setting.value) if setting.key.startswith("plugins") else setting.key
            for setting in plan.unmodelled
        ]
        if (other := plan.other_adapter) and plan.trained_names is None:
            unknown.append(f"{other.key}: {other.value}")
        if plan.method == "other" or (plan.method == "grpo" and not plan.generation):
            unknown.append("this training method")
        if "quantization_config" in self.model.config and not saved_bits(self.model.config):
            unknown.append("the model's own quantization")
        return unknown

    # Memory

    def _step(self, plan: RunPlan, rows: Rows) -> tuple[Step, str]:
        """With its text. Making it may read the tokenizer, and a search asks for it often."""
        key = (
            rows.traced, bool(plan.gpus), plan.lora, plan.quantization, plan.precision.value,
            plan.weights_dtype, plan.attention.value, plan.gradient_checkpointing.value,
            plan.sharding, plan.quantizes_experts, plan.upcasts, plan.trained_names,
        )  # fmt: skip
        if key not in self._steps:
            step = traced_step(plan, self.model, rows.traced)
            self._steps[key] = step, json.dumps(step)
        return self._steps[key]

    def trace(self, plans: Iterable[RunPlan], rows: Rows) -> None:
        """Together, since starting the worker takes longer than a few traces."""
        steps = (self._step(plan, rows) for plan in plans)
        if not (new := {text: step for step, text in steps if text not in self._outcomes}):
            return
        request: TraceRequest = {"steps": list(new.values())}
        reply = self._proofs().call(
            MEMORY_TRACE,
            request,
            depends_on=self.model.config,
            env=client.WITHOUT_GPU,
            announce="Tracing the memory of a training step...",
        )
        failure: Outcome = {"trace": None, "obstacle": reply.problem}
        self._outcomes |= dict.fromkeys(new, failure) | dict(zip(new, reply.answers, strict=False))

    def memory(self, plan: RunPlan, rows: Rows, length: int | None = None) -> Estimate:
        """Raises Unknown."""
        self.trace([plan], rows)
        step, text = self._step(plan, rows)
        if (trace := self._outcomes[text]["trace"]) is None:
            raise Unknown(f"a step cannot be traced: {self._outcomes[text]['obstacle']}")
        length = length or rows.longest
        return estimate(plan, length, self.model.config, step, trace, self._left_unquantized)

    @cached_property
    def _left_unquantized(self) -> int:
        """Unsloth's 4-bit models, for one, keep some of their layers in 16 bits."""
        weights = self.model.weights
        left = (
            math.prod(shape)
            for name, shape in weights.shapes.items()
            if name not in weights.packed and len(shape) == 2
            if is_quantized_on_loading(name, shape)
        )
        return int(sum(left) * (2 - _BYTES_IN_4_BITS)) if weights.packed else 0

    # The search

    def settled(self, plan: RunPlan, rows: Rows, free: int) -> RunPlan:
        """Our own trainer does without checkpointing where there is ample room."""
        if plan.chooses_checkpointing:
            faster = plan.without_checkpointing()
            if self.memory(faster, rows).needed <= _AMPLE * free:
                return faster
        return plan

    def rungs(self, plan: RunPlan) -> list[SmallerRun]:
        found = smaller.rungs(plan, has_experts(self.model))
        is_quantized = "quantization_config" in self.model.config
        return [run for run in found if not (is_quantized and smaller.FOUR_BIT in run.changes)]

    def fitting(self, plan: RunPlan, rows: Rows, free: int, *, cuts: bool) -> Iterator[Fit]:
        """The runs that fit with room to spare, the best first. `cuts` allows shorter rows."""
        if as_it_is := self._with_evaluation(SmallerRun(plan), rows, free):
            yield as_it_is
        ladder = self.rungs(plan)
        self.trace((run.plan for run in ladder), rows)
        runs = [each for rung in ladder for each in smaller.combinations(rung)]
        runs += smaller.shorter_rows(runs[-1], rows.longest) if cuts else ()
        training = self.memory(plan, rows).phases["training"]
        may_fuse = self.model.config.get("model_type") in (plan.fused_families or LIGER_FAMILIES)
        for run in smaller.best_first(
            runs, max(training, key=training.__getitem__), lambda c: may_fuse or c != smaller.FUSED
        ):
            with contextlib.suppress(Unknown):
                if fit := self._with_evaluation(run, rows, free):
                    yield fit

    def _with_evaluation(self, run: SmallerRun, rows: Rows, free: int) -> Fit | None:
        """Evaluation has settings of its own, so those are chosen once training fits."""
        memory = self.memory(replace(run.plan, evaluation=None), rows, run.length)
        if not memory.fits_easily(free):
            return None
        for each in smaller.smaller_evaluations(run):
            if (memory := self.memory(each.plan, rows, run.length)).fits_easily(free):
                return Fit(each, memory)
        return None

    # Time

    @property
    def shapes(self) -> Shapes:
        """Of the weights. A model that is only a config.json has those that a trace built."""
        traces = (each["trace"] for each in self._outcomes.values() if each["trace"])
        built = next((trace["shapes"] for trace in traces), {})
        return self.model.weights.shapes or {name: tuple(shape) for name, shape in built.items()}

    @cached_property
    def _size(self) -> Size:
        return Size.of(self.model.config, self.shapes)

    def work(self, plan: RunPlan, rows: Rows, length: int | None = None) -> Work:
        """Raises Unknown."""
        if unknown := self.unmodelled(plan):
            raise Unknown(f"time is not modelled for {', '.join(unknown)}")
        if rows.sequences is None:
            raise Unknown("the number of rows is unknown")
        sequences, share = rows.sequences.cut(length) if length else rows.sequences, 1.0
        if plan.trained_names is not None and self.shapes:
            share = trained_parameters(plan, self.shapes) / sum(
                map(math.prod, self.shapes.values())
            )
        work = Work(plan, self._size, sequences, share)
        if not work.steps:
            raise Unknown("the run has no steps")
        return work

    def time(self, run: SmallerRun, rows: Rows) -> TimeEstimate | None:
        """From the published speeds of its cards."""
        if run.plan.gpus:
            with contextlib.suppress(Unknown):
                work = self.work(run.plan, rows, run.length)
                return published_pace(work, run.plan.gpus[0]).estimate(work)
        return None
