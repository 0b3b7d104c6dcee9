"""Sharding a model and its adapter with FSDP2, so that no rank ever holds the whole model."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_map

from gpuready.workers.training.patches import without_allocator_warmup

Shards = dict[Any, Any]  # for each weight, the rows of it that are this rank's


def _own_rows(whole: Any) -> Any:
    """As FSDP divides them."""
    pieces, rank = whole.chunk(distributed.get_world_size()), distributed.get_rank()
    return pieces[rank] if rank < len(pieces) else whole[:0]


@contextlib.contextmanager
def loading_shards(device: str) -> Iterator[Shards]:
    """As transformers loads and quantizes each matrix, keep this rank's rows and free the rest."""
    shards: Shards = {}
    if not distributed.is_initialized():  # one process, as in a rehearsal
        backend = "nccl" if device == "cuda" else "gloo"
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)

    def keep(_module: Any, _name: str, weight: Any) -> None:
        if weight is not None and weight.dim() > 1 and not weight.is_meta and weight not in shards:
            shards[weight] = _own_rows(weight.data).clone()
            weight.data = weight.data.new_zeros(()).expand(weight.shape)

    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or it reads every tensor ahead
    with register_module_parameter_registration_hook(keep), without_allocator_warmup():
        yield shards


def shard(model: Any, shards: Shards, device: str) -> None:
    """Each layer is gathered while it runs. The head stays gathered, for the loss's chunks."""
    mesh = init_device_mesh(device, (distributed.get_world_size(),))
    base = model.get_base_model()
    layers = [m for m in base.modules() if type(m).__name__ in (base._no_split_modules or ())]
    inner = {child for layer in layers for child in layer.modules() if child is not layer}
    units = [layer for layer in layers if layer not in inner]
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    if embedding not in {*inner, *units} and not {*embedding.parameters()} & {*head.parameters()}:
        units.append(embedding)
    for unit in (*units, model):
        for weight in unit.parameters():
            if weight in shards:  # FSDP takes this rank's rows from a tensor of the whole shape
                weight.data = weight.data.new_empty(weight.shape)
                _own_rows(weight.data).copy_(shards.pop(weight))
        originals = [weight for weight in unit.parameters() if not isinstance(weight, DTensor)]
        fully_shard(unit, mesh=mesh, reshard_after_forward=unit is not model)
        for weight in originals:  # bitsandbytes' own references would keep them alive
            weight.data = weight.data.new_empty(0)


def gathered(state: Any) -> Any:
    """Whole tensors, on the CPU. Every rank must ask."""
    return tree_map(lambda t: t.full_tensor().cpu() if isinstance(t, DTensor) else t, state)


def like(weight: Any, whole: Any) -> Any:
    """A whole tensor, sharded as that weight is if it has its shape."""
    if not isinstance(weight, DTensor) or getattr(whole, "shape", None) != weight.shape:
        return whole
    whole = whole.to(weight.device)
    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
