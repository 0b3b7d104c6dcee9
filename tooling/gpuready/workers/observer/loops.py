"""A training loop of the user's own. After its first steps, it runs on a hollow model.

A hollow model returns its last real output, stretched to the new batch, so that the loop's
counters, schedule and saves stay real at a few milliseconds a batch.
"""

from __future__ import annotations

import atexit
import copy
import inspect
import time
from collections.abc import Mapping
from typing import Any

from gpuready.workers.observer import script
from gpuready.workers.observer.batches import Tally, length_of
from gpuready.workers.observer.devices import widen
from gpuready.workers.observer.record import (
    begin,
    do_without,
    finish,
    note_training,
    record,
    settings,
    wrap,
)
from gpuready.workers.observer.result import Result, moved, sample_weights
from gpuready.workers.observer.setup import dtype_name, start_training
from gpuready.workers.observer.steps import Library, cropped, most_tokens

_REAL_STEPS, _MOST_REAL_STEPS, _REAL_PASSES = 2, 20, 2
_PROGRESS = 1e-3
_MOST_SECONDS = 10  # of CPU time, after which each epoch is cut short
_loops: list[Loop] = []
_optimizers: list[Any] = []  # the last that was made
_last_loader: list[Any] = []  # that gave a batch


class Loop:
    def __init__(self, base: Any, batch: Any, rows: int):
        self.base, self._whole = base, _outermost(base)
        script.mark("train")
        optimizer = _optimizers[-1]
        given = {
            "optim": {"sgd": "sgd", "adafactor": "adafactor"}.get(
                name := type(optimizer).__name__.lower(), name if "bit" in name else "adamw_torch"
            ),
            "learning_rate": max(
                float(g.get("initial_lr", g["lr"]) or 0) for g in optimizer.param_groups
            ),
            "per_device_train_batch_size": rows,
            "has_own_loss": "labels" not in batch,
        }
        start_training(self._whole, base, given)
        self._training = record["trainings"][-1]
        self._before = self._after = sample_weights(self._whole)
        held = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
        self.smallest = min(held, key=lambda p: p.numel(), default=next(base.parameters()))
        self._tally = Tally(base, rows)
        self._batches = self._steps = self._passes = self._skipped = 0
        self.is_hollow, self.loader = False, _last_loader[:]
        self.deadline = time.process_time() + _MOST_SECONDS
        begin("the first step")

    def wants_real_pass(self, batch: Any) -> bool:
        self._batches, self._passes = self._batches + 1, self._passes + 1
        self._tally.add(batch)
        if self._batches == 1 or self._tally.found:
            self.note()
        if self._tally.found:
            finish()
        return not self.is_hollow and self._passes <= _REAL_PASSES

    def skip(self, batches: int) -> None:
        self._skipped += batches
        do_without("the later batches of each epoch")

    def step(self) -> None:
        self._steps, self._passes = self._steps + 1, 0
        self._training["step"] = self._steps + 1
        if not self.is_hollow:
            self._after = sample_weights(self._whole)
            has_moved = self._steps >= _REAL_STEPS and bool(moved(self._before, self._after))
            self.is_hollow = has_moved or self._steps >= _MOST_REAL_STEPS
            begin("a later step")

    def note(self) -> None:
        share = self._batches / (self._batches + self._skipped)
        accumulation = max(round(self._batches / max(self._steps, 1)), 1)
        self._training["values"]["gradient_accumulation_steps"] = accumulation
        self._training["batches"] = self._tally.batches(share)
        self._training["steps"] = round(self._steps / share)
        self._training["step"] = self._steps
        note_training()

    def end(self) -> None:
        _loops.remove(self)
        self.note()
        if "failure" not in record and self._steps:
            Result(self.base, [self._before, self._after], self._tally.first, "")
        elif "failure" not in record:  # gradients were on, as they can be in a test of the model
            record["trainings"].remove(self._training)


def _end() -> None:
    for loop in _loops[:]:
        loop.end()


def _outermost(base: Any) -> Any:
    """The module that was called, which may add an adapter or a head."""
    import torch

    frames = (info.frame for info in reversed(inspect.stack(0)))
    modules = (
        m for frame in frames if isinstance(m := frame.f_locals.get("self"), torch.nn.Module)
    )
    return next((module for module in modules if base in module.modules()), base)


def watch_forward(model: Any) -> None:
    """On its class, so that copying or pickling the model takes no hook along."""
    kind = type(model)
    if hasattr(kind.forward, "is_watched"):
        return

    @wrap(kind, "forward")
    def _(forward: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        batch = {**dict(zip(("input_ids", "attention_mask"), args, strict=False)), **kwargs}
        ids = batch.get("input_ids")
        if Library.depth or args[2:] or getattr(ids, "ndim", 0) != 2 or kwargs.get("use_cache"):
            return forward(model, *args, **kwargs)
        return _pass(forward, model, {k: v for k, v in batch.items() if v is not None})

    kind.forward.is_watched = True


def _pass(forward: Any, model: Any, batch: dict[str, Any]) -> Any:
    import torch

    shape = batch["input_ids"].shape
    loop = next((loop for loop in _loops if loop.base is model), None)
    trains = torch.is_grad_enabled() and bool(_optimizers) and _is_optimized(model, loop)
    if trains and loop is None:
        for earlier in _loops[:]:
            earlier.end()
        _loops.append(loop := Loop(model, batch, shape[0]))
    last = vars(model).setdefault("last_outputs", {})
    kind = (trains, *sorted(batch))
    count, output, seen = last.get(kind, (0, None, None))
    is_real = loop.wants_real_pass(batch) if loop and trains else count < _REAL_PASSES
    if is_real or output is None:
        if record["trainings"]:
            widen(model)
        short = cropped(batch, most_tokens(batch["input_ids"].device))
        output, seen = Library.running(forward, model, **short), short["input_ids"].shape
        last[kind] = count + 1, _each_tensor(output, lambda t: t.detach()), seen
        if trains and getattr(output, "loss", None) is not None:
            note_training(losses=[*record["trainings"][-1]["losses"], float(output.loss.detach())])
        if seen == shape:
            return output
    elif loop and trains:  # so that backward, a scaler and the optimizer have a gradient to work on
        tie = loop.smallest.flatten()[0] * 0
        return _each_tensor(output, lambda t: _stretched(t, seen, shape, tie))
    else:  # a loss that stood still would make the loop stop early
        output = _each_tensor(output, lambda t: t if t.ndim else t * (1 - _PROGRESS))
        last[kind] = count, output, seen
    return _each_tensor(output, lambda t: _stretched(t, seen, shape, 0))


def _is_optimized(model: Any, loop: Loop | None) -> bool:
    """And not a teacher or a reference."""
    if loop or _loops:
        held = {id(p) for group in _optimizers[-1].param_groups for p in group["params"]}
        return bool(loop) or any(id(p) in held for p in model.parameters())
    return True


def _each_tensor(output: Any, change: Any) -> Any:
    if isinstance(output, Mapping):
        result: Any = copy.copy(output)
        for key, value in output.items():
            result[key] = _each_tensor(value, change)
        return result
    if isinstance(output, tuple):
        return tuple(_each_tensor(value, change) for value in output)
    return change(output) if hasattr(output, "detach") else output


def _stretched(tensor: Any, seen: Any, shape: Any, tie: Any) -> Any:
    """Without copying it."""
    if tensor.ndim > 2 and tensor.shape[:2] == seen:
        return (tensor[:1, :1] + tie).expand(*shape, *tensor.shape[2:])
    if tensor.ndim and len(tensor) == seen[0]:
        return (tensor[:1] + tie).expand(shape[0], *tensor.shape[1:])
    return tensor + tie


def patch_torch(torch: Any) -> None:
    from torch.optim.optimizer import (
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )
    from torch.utils.data.dataloader import _BaseDataLoaderIter as Batches

    atexit.register(_end)

    @wrap(torch.optim.Optimizer, "__init__")
    def _(make: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        if not Library.depth:
            script.mark("optimizer")
            _optimizers[:] = [optimizer]

    def before_step(optimizer: Any, *_: Any) -> None:
        if _loops and _loops[-1].is_hollow and optimizer in _optimizers:
            _loops[-1].smallest.grad = None  # or momentum would move it

    def after_step(optimizer: Any, *_: Any) -> None:
        if _loops and optimizer in _optimizers and not Library.depth:
            _loops[-1].step()

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)

    @wrap(torch.utils.data.DataLoader, "__init__")
    def _(make: Any, *args: Any, **kwargs: Any) -> None:
        if script.is_users(script.caller()) and "batch_size" not in script.lines:
            script.mark("loader")
        make(*args, **kwargs)

    @wrap(Batches, "__next__")
    def _(following: Any, batches: Any) -> Any:
        _last_loader[:] = [batches._dataset]
        loop = _loops[-1] if _loops and not Library.depth else None
        if loop and loop.is_hollow and time.process_time() > loop.deadline:
            left = (length_of(batches) or 0) - batches._num_yielded
            is_its_own = any(rows is batches._dataset for rows in loop.loader)
            if is_its_own and batches._num_yielded >= _REAL_PASSES and left > 0:
                loop.skip(left)
                raise StopIteration
        return following(batches)

    @wrap(torch.amp.GradScaler, "__init__")
    def _(make: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
        if script.users_line() and not Library.depth and kwargs.get("enabled", True):
            script.values["has_scaler"] = True
            kwargs |= {} if settings["stands_in"] else {"init_scale": 128.0}
        make(scaler, *args, **kwargs)

    @wrap(torch.autocast, "__init__")
    def _(make: Any, context: Any, device_type: str, dtype: Any = None, enabled: bool = True,
          *args: Any, **kwargs: Any) -> None:  # fmt: skip
        if device_type == "cuda" and enabled and not Library.depth and not _loops:
            script.values["bf16" if dtype_name(dtype) == "bfloat16" else "fp16"] = True
        is_on = enabled and not settings["stands_in"]
        make(context, device_type, dtype, is_on, *args, **kwargs)
