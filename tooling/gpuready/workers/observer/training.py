"""`Trainer.train`, jumping between the steps at which runs die, under their real numbers."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

from gpuready.workers.observer import failures, saves, script
from gpuready.workers.observer.batches import length_of, read_batches
from gpuready.workers.observer.devices import turn_off_half_precision
from gpuready.workers.observer.held_out import read_held_out
from gpuready.workers.observer.record import (
    STARTED,
    CannotObserve,
    begin,
    finish,
    note,
    note_training,
    record,
    settings,
    wrap,
)
from gpuready.workers.observer.result import Result, Samples, sample_weights
from gpuready.workers.observer.rewards import constant_rewards
from gpuready.workers.observer.setup import start_training
from gpuready.workers.observer.steps import Library, shorten_steps

_LOSS_SCALE = 128.0


class _Interrupted(Exception):
    """As a pre-emption would, right after the first checkpoint."""


def patch_trainer(module: Any) -> None:
    @wrap(module.Trainer, "__init__")
    def _(make: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        script.mark("trainer")
        turn_off_half_precision(kwargs.get("args", args[1] if args[1:] else None))
        make(trainer, *args, **kwargs)
        shorten_steps(trainer)

    @wrap(module.Trainer, "train")
    def _(
        train: Any, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """A checkpoint of the real model does not fit the copy, so the run starts afresh."""
        models = (m for m in trainer.model.modules() if isinstance(m, module.PreTrainedModel))
        if (model := next(models, None)) is None:
            raise CannotObserve("its model is not one of transformers'")
        script.mark("train")
        given = _settings_of(trainer, resume_from_checkpoint)
        start_training(trainer.model, model, given, getattr(trainer, "ref_model", None))
        if settings["held_out"]:
            note_training(held_out=read_held_out(trainer, settings["held_out"]))
        batches, examples = read_batches(trainer, model)
        note_training(batches=batches)
        if settings["find"]:
            finish()
        if hasattr(trainer, "reward_funcs"):
            note_training(constant_rewards=constant_rewards(trainer))
        trainer.add_callback(jumps := _jumping(module.TrainerCallback)())
        jumps.history.append(sample_weights(trainer.model))
        if scaler := trainer.accelerator.scaler:  # from its usual scale, fp16 skips the first steps
            scaler._init_scale = _LOSS_SCALE

        def start(checkpoint: str | None) -> Any:
            return Library.running(train, trainer, checkpoint, *args, **kwargs)

        try:
            output = _run(start)
        finally:
            trainer.remove_callback(jumps)
        if settings["result"] is None:  # any checkpoint may be what the program goes on with
            saves.fill_in_checkpoints(trainer.args, jumps.written, jumps.saves)
        history = [*jumps.history, sample_weights(trainer.model)]
        Result(model, history, examples, trainer.args.output_dir)
        return output

    @wrap(module.Trainer, "push_to_hub")
    def _(push: Any, *args: Any, **kwargs: Any) -> Any:
        stage = record["stage"]
        begin("the push")
        page = push(*args, **kwargs)
        begin(stage)
        return page


def _settings_of(trainer: Any, checkpoint: Any) -> dict[str, Any]:
    folders = Path(trainer.args.output_dir).glob("checkpoint-*") if checkpoint is True else ()
    named = [Path(checkpoint)] if isinstance(checkpoint, str | os.PathLike) else folders
    # A checkpoint of this very rehearsal is no file of the user's.
    is_ours = any(folder.exists() and folder.stat().st_mtime >= STARTED for folder in named)
    loss = getattr(type(trainer).compute_loss, "__code__", None)
    return {
        **vars(trainer.args),
        "resume_from_checkpoint": None if is_ours else checkpoint,
        "trainer": [kind.__name__ for kind in type(trainer).__mro__],
        "has_scaler": script.values.get("fp16"),
        "has_own_loss": bool(loss and script.is_users(loss.co_filename)),
    }


def _run(start: Any) -> Any:
    """A run that cannot resume may still end, so the rest is rehearsed in either case."""
    try:
        return start(None)
    except _Interrupted as stop:
        checkpoint = str(stop)
    begin("resuming")
    try:
        return start(checkpoint)
    except Exception as error:
        if record["stage"] != "resuming":
            raise
        note_training(resume_failure=failures.failure_of(error))
        note(stage="a later step")
    return start(None)


def _jumping(base: Any) -> Any:
    class Jumps(base):  # type: ignore[misc]
        def __init__(self) -> None:
            self.history: list[Samples] = []
            self.written: list[int] = []  # the steps at which it has saved
            self.saves: list[int] = []  # those at which the real run does
            self._has_evaluated = False
            self._stops: list[int] = []
            self._epoch_end: int | None = None

        def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
            note_training(steps=state.max_steps)
            if not self._stops:
                begin("the first step")
                self._plan(args, state, parts["train_dataloader"])

        def _plan(self, args: Any, state: Any, loader: Any) -> None:
            strategies = {"eval_steps": args.eval_strategy, "save_steps": args.save_strategy}
            # Past the warm-up too, where the learning rate is high enough to move the weights.
            stops = {1, args.get_warmup_steps(state.max_steps) + 1, state.max_steps}
            for name in (name for name, strategy in strategies.items() if strategy == "steps"):
                every = getattr(state, name) or state.max_steps
                stops.add(every * max(math.ceil((args.eval_delay or 0) / every), 1))
            if "epoch" in strategies.values():
                self._epoch_end = _steps_in_epoch(args, loader)
                stops.add(self._epoch_end or 1)
            if "train" in script.lines and args.logging_strategy == "steps":  # it may read its logs
                stops.add(state.logging_steps or 1)
            every = {"steps": state.save_steps, "epoch": self._epoch_end}.get(args.save_strategy)
            self.saves = [*range(every, state.max_steps, every), state.max_steps] if every else []
            self._stops = sorted(stop for stop in stops if stop <= state.max_steps)

        def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
            step = next((s for s in self._stops if s > state.global_step), state.global_step + 1)
            if record["stage"] != "resuming" and step > 1:
                begin("the last step" if step == state.max_steps else "a later step")
            scheduler = parts["lr_scheduler"]
            if step > state.global_step + 1 and hasattr(scheduler, "lr_lambdas"):
                scheduler.last_epoch = step - 2
                scheduler.step()
            state.global_step = step - 1
            note_training(step=step)

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            saves.release(os.path.join(args.output_dir, f"checkpoint-{state.global_step}"))
            if record["stage"] == "resuming":
                begin("the last step" if state.global_step == state.max_steps else "a later step")
            control.should_epoch_stop |= state.global_step == self._epoch_end
            self._announce(control)

        def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self._announce(control)
            if state.global_step >= state.max_steps and not (
                control.should_evaluate or control.should_save
            ):
                self._end(args)

        def _announce(self, control: Any) -> None:
            if control.should_evaluate and not self._has_evaluated:
                begin("the first evaluation")
            elif control.should_save and not self.written:
                begin("the first checkpoint")

        def _end(self, args: Any) -> None:
            if args.load_best_model_at_end:
                begin("loading the best model")

        def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
            self._has_evaluated |= bool(state.global_step)
            self.history += [sample_weights(parts["model"])] if state.global_step else []

        def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            is_first = not self.written
            self.written.append(state.global_step)
            checkpoint = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
            if is_first:
                begin("the first checkpoint")
            if state.global_step >= state.max_steps:
                self._end(args)
            elif is_first and not args.save_only_model:
                raise _Interrupted(checkpoint)

    return Jumps


def _steps_in_epoch(args: Any, loader: Any) -> int | None:
    """None for a stream, which has no epochs."""
    batches = length_of(loader)
    return batches and max(math.ceil(batches / args.gradient_accumulation_steps), 1)
