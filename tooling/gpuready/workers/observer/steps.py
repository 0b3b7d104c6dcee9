"""Making each step, evaluation and generation cheap, whatever its real size."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from gpuready.workers.observer.batches import sides
from gpuready.workers.observer.record import note, record, wrap

# In a batch. Each token's logits have the real vocabulary.
_MOST_TOKENS = {"cpu": 256, "cuda": 4096}
_SHORTEST_ROW, _MOST_NEW_TOKENS = 8, 8


def shorten_steps(trainer: Any) -> None:
    """One cropped micro-batch for each step, and one for each evaluation."""
    most = _MOST_TOKENS.get(trainer.args.device.type, _MOST_TOKENS["cpu"])
    losses: dict[str, Any] = {}

    @wrap(trainer, "training_step")
    def _(step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # The last of a step's micro-batches is the one whose gradients the ranks share.
        if not trainer.accelerator.sync_gradients and losses.get("last") is not None:
            return losses["last"]
        losses["last"] = step(model, cropped(inputs, most), *args, **kwargs)
        note(losses=[*record.get("losses", []), float(losses["last"])])
        return losses["last"]

    @wrap(trainer, "prediction_step")
    def _(step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return step(model, cropped(inputs, most), *args, **kwargs)

    @wrap(trainer, "evaluation_loop")
    def _(loop: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        # A classifier's metrics need every prediction, and its logits are small.
        is_classifier = trainer.compute_metrics and not _generates(trainer.model)
        return loop(dataloader if is_classifier else _FirstBatch(dataloader), *args, **kwargs)


def _generates(model: Any) -> bool:
    return getattr(model, "can_generate", lambda: True)()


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
    @wrap(module.GenerationMixin, "generate")
    def _(generate: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("max_length", None)
        return generate(*args, **kwargs | {"max_new_tokens": _MOST_NEW_TOKENS})
