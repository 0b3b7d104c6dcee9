"""One process of a training run."""

from __future__ import annotations

import logging
import signal
import statistics
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm import tqdm

from gpuready.workers.checkpoints import find_checkpoints
from gpuready.workers.messages.training import RUN, RunRequest, RunResult
from gpuready.workers.protocol import KnownFault, is_asked_to_stop, offer_to_save
from gpuready.workers.training.adapter import has_learnt
from gpuready.workers.training.best import KeepBest
from gpuready.workers.training.trainer import Trainer, make_arguments, make_trainer

_FIRST_LOSS_SCALE = 2**16


class _SaveAndStop(transformers.TrainerCallback):  # type: ignore[misc]
    """Finish the step, save and stop, when told to or when gpuready has gone."""

    def __init__(self) -> None:
        self._can_save = self._asked = self.stopped = False

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        """Until the first step there is nothing to save, and a signal ends the process at once."""
        if not self._can_save:
            self._can_save = True
            for number in (signal.SIGTERM, signal.SIGINT):  # a scheduler signals every process
                signal.signal(number, lambda *_: setattr(self, "_asked", True))
            offer_to_save()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._asked |= is_asked_to_stop()
        # Every rank must stop at the same step, or the others would wait for it for ever.
        if (
            max(_from_every_rank(int(self._asked), args.device))
            and state.global_step < state.max_steps
        ):
            self.stopped = control.should_save = control.should_training_stop = True


class _Progress(transformers.TrainerCallback):  # type: ignore[misc]
    """A bar on a terminal, and a line for each logged loss anywhere else."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        first = "Evaluating the base model, then training" if args.eval_on_start else "Training"
        _say(args, f"{first} to step {state.max_steps:,}...")
        self._start = time.monotonic(), state.global_step
        hidden = None if state.is_local_process_zero else True
        self._bar = tqdm(
            total=state.max_steps, initial=state.global_step, unit="step", disable=hidden
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update()
        control.should_log |= state.global_step == state.max_steps

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "eval_loss" in logs and state.is_local_process_zero:
            tqdm.write(
                f"eval loss at step {state.global_step}: {logs['eval_loss']:.4f}", sys.stderr
            )
            self._start = time.monotonic(), state.global_step
        if "loss" not in logs or not state.is_local_process_zero:
            return
        self._bar.set_postfix(loss=f"{logs['loss']:.4f}")
        if self._bar.disable:
            began, first = self._start
            pace = (time.monotonic() - began) / max(state.global_step - first, 1)
            left = tqdm.format_interval(pace * (state.max_steps - state.global_step))
            line = (
                f"step {state.global_step}/{state.max_steps}  loss {logs['loss']:.4f}  {left} left"
            )
            print(line, file=sys.stderr, flush=True)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._bar.close()


class _StepTimes(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.monotonic()

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        self.seconds.append(time.monotonic() - self._began)


def _say(arguments: Any, text: str) -> None:
    if arguments.local_process_index == 0:
        print(text, file=sys.stderr, flush=True)


def _from_every_rank(number: int, device: Any) -> list[int]:
    if not torch.distributed.is_initialized():
        return [number]
    numbers = [
        torch.zeros(1, dtype=torch.long, device=device)
        for _ in range(torch.distributed.get_world_size())
    ]
    torch.distributed.all_gather(numbers, torch.tensor([number], device=device))
    return [int(item) for item in numbers]


def _require_one_adapter(trainer: Trainer) -> None:
    """Ranks whose gradients are not shared each learn from a part of the data, silently."""
    total = sum(weight.double().abs().sum() for weight in trainer.trained_weights().values())
    totals = _from_every_rank(int(total * 1e6), trainer.args.device)
    if max(totals) - min(totals) > 1e-6 * max(totals):
        raise RuntimeError("the processes ended with different adapters, so none was saved")


def _require_change(trainer: Trainer) -> None:
    # In fp16, steps are skipped by design until the loss scale has fallen far enough.
    scaler = trainer.accelerator.scaler
    skipped = scaler is not None and scaler.get_scale() < _FIRST_LOSS_SCALE
    if has_learnt(trainer.trained_weights()):
        return
    steps = trainer.state.global_step
    unchanged = f"the adapter is unchanged after step {steps}"
    if skipped:
        raise KnownFault("run.too-few-steps", f"{unchanged}: fp16 skipped each step for overflow")
    if steps == 1 and trainer.args.get_warmup_steps(steps):
        raise KnownFault("run.too-few-steps", f"{unchanged}, whose learning rate was 0")
    raise KnownFault("config.no-gradients", f"{unchanged}: no gradient reaches its layers")


def _common_checkpoint(request: RunRequest, device: Any) -> str | None:
    """The newest that every node has: one may have been stopped before it could save."""
    step = min(_from_every_rank(request["resume_step"], device))
    return str(find_checkpoints(Path(request["output"]))[step]) if step else None


def train(request: RunRequest) -> RunResult:
    job, stopper = request["job"], _SaveAndStop()
    arguments = make_arguments(job, request["output"], request["max_steps"])
    checkpoint = _common_checkpoint(request, arguments.device)
    times = _StepTimes()
    _say(arguments, "Loading the model...")
    trainer = make_trainer(job, arguments, [times, stopper, _Progress()], checkpoint)
    trainer.adapter_files = request["adapter_files"]
    # Inside `train`: a model that was evaluated first is never wrapped to share its gradients.
    trainer.args.eval_on_start = checkpoint is None and trainer.eval_dataset is not None
    trainer.add_callback(best := KeepBest(trainer))
    trainer.train(resume_from_checkpoint=checkpoint)
    _require_one_adapter(trainer)
    if not stopper.stopped:
        _require_change(trainer)
    history = trainer.state.log_history
    before = next((entry["eval_loss"] for entry in history if "eval_loss" in entry), None)
    after = best_step = None
    if not stopper.stopped:
        if before is not None:
            _say(arguments, "Evaluating the tuned model...")
            after = trainer.evaluate()["eval_loss"]
        best_step, after = best.publish(Path(request["output"], "adapter"), after)
    on_gpu = job["model"]["device"] == "cuda"
    result: RunResult = {
        "finished": not stopper.stopped,
        "steps": trainer.state.global_step,
        "planned_steps": trainer.state.max_steps,
        "eval_loss_before": before,
        "eval_loss_after": after,
        "best_step": best_step,
        "eval_losses": [[e["step"], e["eval_loss"]] for e in history if "eval_loss" in e],
        "losses": [[e["step"], e["loss"]] for e in history if "loss" in e],
        "step_seconds": statistics.median(times.seconds) if times.seconds else None,
        "processes": trainer.args.world_size,
        "peak_gpu_bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
        "peak_ram_bytes": _peak_memory(),
        "paged_bytes": sum(
            value.nbytes
            for state in trainer.optimizer.state.values()
            for value in state.values()
            if getattr(value, "is_paged", False)
        ),
    }
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    return result


@RUN.handler
def handle(request: RunRequest) -> Iterator[RunResult]:
    transformers.logging.set_verbosity_error()
    for library in ("bitsandbytes", "kernels"):  # they complain of being offline
        logging.getLogger(library).setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)  # about our calls, which a user cannot change
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    yield train(request)


def _peak_memory() -> int:
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak << 10
