"""Making each step, evaluation and generation cheap, whatever its real size."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any

from gpuready.workers.messages.observer import Evaluated
from gpuready.workers.observer import failures
from gpuready.workers.observer.batches import length_of, sides
from gpuready.workers.observer.devices import widen
from gpuready.workers.observer.record import note_training, record, settings, wrap

# In a batch. Each token's logits have the real vocabulary.
_MOST_TOKENS = {"cpu": 64, "cuda": 4096}
_SHORTEST_ROW, _MOST_NEW_TOKENS, _WHOLE_GENERATIONS = 8, 8, 8
_MOST_SECONDS = 2  # of CPU time, for reading an evaluation's batches
_MOST_PREDICTED = 2**18  # tokens of a classifier's evaluation


class Library:
    """Is a trainer or `generate` at work? Otherwise a model is called by a loop of the user's."""

    depth = 0

    @classmethod
    def running(cls, run: Any, *args: Any, **kwargs: Any) -> Any:
        cls.depth += 1
        try:
            return run(*args, **kwargs)
        finally:
            cls.depth -= 1


def most_tokens(device: Any) -> int:
    return _MOST_TOKENS.get(device.type, _MOST_TOKENS["cpu"])


def shorten_steps(trainer: Any) -> None:
    """One cropped micro-batch for each step, and one for each evaluation."""
    most = most_tokens(trainer.args.device)
    losses: dict[str, Any] = {}
    seen: list[int] = []  # the tokens of each batch of this evaluation

    @wrap(trainer, "training_step")
    def _(step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # The last of a step's micro-batches is the one whose gradients the ranks share.
        if not trainer.accelerator.sync_gradients and losses.get("last") is not None:
            return losses["last"]
        losses["last"] = step(model, cropped(inputs, most), *args, **kwargs)
        note_training(losses=[*record["trainings"][-1]["losses"], float(losses["last"])])
        return losses["last"]

    @wrap(trainer, "prediction_step")
    def _(step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = cropped(inputs, most if sum(seen) < _MOST_PREDICTED else 0)
        seen.append(sum(ids.numel() for _, ids, *_ in sides(inputs)))
        return Library.running(step, model, inputs, *args, **kwargs)

    @wrap(trainer, "evaluation_loop")
    def _(loop: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        seen.clear()
        if record["trainings"]:  # until then its types are the program's own, for the plan
            widen(trainer.model)
        # A classifier's metrics need every prediction, and its logits are small.
        is_whole = not _generates(trainer.model) and length_of(dataloader)
        width = _widest(dataloader) if settings["gives_plan"] else 0
        output = loop(dataloader if is_whole else _FirstBatch(dataloader), *args, **kwargs)
        if output.predictions is not None and not Library.depth:
            failures.made_up.add("predictions")
        if settings["gives_plan"] and record["trainings"]:
            _note_evaluation(trainer, dataloader, width, _bytes(output.predictions), sum(seen))
        return output


def _generates(model: Any) -> bool:
    return getattr(model, "can_generate", lambda: True)()


def _widest(loader: Any) -> int:
    deadline = time.process_time() + _MOST_SECONDS
    batches = itertools.takewhile(lambda _: time.process_time() < deadline, loader)
    rows = (ids.shape for batch in batches for _, ids, *_ in sides(batch))
    widths = (width // (1 if count > 1 else loader.batch_size or 1) for count, width in rows)
    return max(widths, default=0)


def _bytes(kept: Any) -> int:
    return sum(map(_bytes, kept)) if isinstance(kept, list | tuple) else getattr(kept, "nbytes", 0)


def _note_evaluation(trainer: Any, loader: Any, width: int, kept: int, tokens: int) -> None:
    each = kept / max(tokens, 1)
    vocabulary = getattr(getattr(trainer.model, "config", None), "vocab_size", None)
    found: Evaluated = {
        "rows": length_of(loader.dataset) or 0,
        "width": width,
        "kept_bytes": each,
        "keeps_logits": bool(vocabulary and each >= vocabulary),
    }
    every = (found, record["trainings"][-1].get("evaluated", found))
    note_training(evaluated=max(every, key=lambda it: (it["rows"] * it["kept_bytes"], it["width"])))


class _FirstBatch:
    def __init__(self, loader: Any):
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._loader, 1)

    def __len__(self) -> int:
        return 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def cropped(batch: Any, most: int) -> Any:
    """Each row keeps the tokens up to its last trained one, so that it still has a loss."""
    import torch

    if not isinstance(batch, Mapping) or any("pixel" in key or "cu_seq" in key for key in batch):
        return batch  # other tensors count these tokens
    if any(getattr(t, "ndim", 0) == 1 and not key.startswith("label") for key, t in batch.items()):
        most *= 64  # those may be places in the rows, so only a very large batch is cropped
    result = dict(batch)
    for prefix, ids, mask, trained in sides(batch):
        rows, length = ids.shape
        if length <= (width := max(most // rows, _SHORTEST_ROW)):
            continue
        wanted = next(
            tensor for tensor in (trained, mask, torch.ones_like(ids)) if tensor is not None
        )
        places = torch.arange(length, device=ids.device)
        ends = ((wanted != 0) * (places + 1)).amax(1, keepdim=True).clamp(min=width)
        window = ends - width + places[:width]
        for key, tensor in batch.items():
            if key.startswith(prefix) and getattr(tensor, "shape", None) == ids.shape:
                result[key] = tensor.gather(1, window)
            elif getattr(tensor, "ndim", 0) == 4:  # a mask that keeps packed rows apart
                result[key] = tensor[..., :width, :width]
    return result


def shorten_generation(module: Any) -> None:
    calls = itertools.count()

    @wrap(module.GenerationMixin, "generate")
    def _(generate: Any, *args: Any, **kwargs: Any) -> Any:
        failures.made_up.add("text")
        for name in ("max_length", "min_length", "min_new_tokens"):
            kwargs.pop(name, None)
        most = _MOST_NEW_TOKENS if Library.depth or next(calls) < _WHOLE_GENERATIONS else 1
        return Library.running(generate, *args, **kwargs | {"max_new_tokens": most})
