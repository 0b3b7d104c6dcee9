"""`Trainer.train`, jumping between the steps at which runs die, under their real numbers."""

from __future__ import annotations

import atexit
import math
import os
from typing import Any

from gpuready.workers.observer.batches import read_batches
from gpuready.workers.observer.record import begin, failure_of, finish, note, record, settings, wrap
from gpuready.workers.observer.result import Result, Samples, sample_weights
from gpuready.workers.observer.steps import shorten_steps

_LOSS_SCALE = 128.0


class _Interrupted(Exception):
    """As a pre-emption would, right after the first checkpoint."""


def patch_trainer(module: Any) -> None:
    @wrap(module.Trainer, "train")
    def _(
        train: Any, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """A checkpoint of the real model does not fit the copy, so the run starts afresh."""
        model = next(m for m in trainer.model.modules() if isinstance(m, module.PreTrainedModel))
        begin("reading the batches")
        batches, examples = read_batches(trainer, model)
        note(batches=batches, learns_from_rewards=hasattr(trainer, "reward_funcs"))
        if settings["find"]:
            finish()
        shorten_steps(trainer)
        trainer.add_callback(jumps := _jumping(module.TrainerCallback)())
        jumps.history.append(sample_weights(trainer.model))
        if scaler := trainer.accelerator.scaler:  # from its usual scale, fp16 skips the first steps
            scaler._init_scale = _LOSS_SCALE
        try:
            output = train(trainer, None, *args, **kwargs)
        except _Interrupted as stop:
            output = _resume(lambda start: train(trainer, start, *args, **kwargs), str(stop))
        trainer.remove_callback(jumps)
        result = Result(trainer, model, jumps.history, examples)
        note(has_moved=result.has_moved)
        begin("the final save")
        atexit.register(result.judge)
        return output

    @wrap(module.Trainer, "push_to_hub")
    def _(push: Any, *args: Any, **kwargs: Any) -> Any:
        begin("the push")
        return push(*args, **kwargs)


def _resume(train: Any, checkpoint: str) -> Any:
    """A run that cannot resume may still end, so the rest is rehearsed in either case."""
    begin("resuming")
    try:
        return train(checkpoint)
    except Exception as error:
        if record["stage"] != "resuming":
            raise
        note(resume_error=failure_of(error)["error"]["text"], stage="a later step")
    return train(None)


def _jumping(base: Any) -> Any:
    class Jumps(base):  # type: ignore[misc]
        def __init__(self) -> None:
            self.history: list[Samples] = []
            self._has_saved = False
            self._stops: list[int] = []
            self._epoch_end: int | None = None

        def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
            note(steps=state.max_steps)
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
            note(step=step)

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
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
            if control.should_evaluate and "the first evaluation" not in record["reached"]:
                begin("the first evaluation")
            elif control.should_save and not self._has_saved:
                begin("the first checkpoint")

        def _end(self, args: Any) -> None:
            if args.load_best_model_at_end:
                begin("loading the best model")

        def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
            self.history += [sample_weights(parts["model"])] if state.global_step else []

        def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            is_first, self._has_saved = not self._has_saved, True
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
    try:
        return max(math.ceil(len(loader) / args.gradient_accumulation_steps), 1)
    except TypeError:
        return None
