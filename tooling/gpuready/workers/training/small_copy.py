"""Save a small copy of a model for another trainer to rehearse on."""

from __future__ import annotations

from collections.abc import Iterator

from gpuready.workers.messages.training import SMALL_COPY, CopyRequest, Rehearsed
from gpuready.workers.protocol import Stage
from gpuready.workers.training.model import dtype_of, load_on_meta
from gpuready.workers.training.small_model import make_small_model


@SMALL_COPY.handler
def handle(request: CopyRequest) -> Iterator[Rehearsed | Stage]:
    yield Stage("loading the model")
    if request["shapes"]:
        load_on_meta(request["model"], request["shapes"])
    yield Stage("making a small copy of the model")
    if (small := make_small_model(request["model"], whole_vocabulary=True)) is None:
        yield {"layers": None}
        return
    small.to(dtype_of(request["dtype"])).save_pretrained(request["folder"])
    yield {"layers": getattr(small.config.get_text_config(), "num_hidden_layers", 0)}
