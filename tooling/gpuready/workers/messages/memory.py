"""The memory trace. One serves every batch size, optimizer, loss and way of sharding."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence
from typing import Literal, TypedDict

from gpuready.workers.messages.training import Dtype, ModelJob
from gpuready.workers.protocol import Worker


class Step(TypedDict):
    model: ModelJob  # its precision is float32 if there is no autocast
    length: int
    weights: Dtype  # as they are loaded
    trains_in_float32: bool
    trained_names: list[str] | None
    upcasts: Literal["all", "norms", "experts"] | None
    quantizes_experts: bool
    is_lean: bool  # our own trainer's forward pass, where the model allows it
    every_layer: bool  # none stands for another; this is what the shortcut is tested against


def is_trained(name: str, patterns: Sequence[str] | None) -> bool:
    """Patterns are as for fnmatch, or regular expressions if they begin with ^."""
    return patterns is None or any(
        re.match(each if each.startswith("^") else fnmatch.translate(each), name)
        for each in patterns
    )


class TraceRequest(TypedDict):
    steps: list[Step]


class Moment(TypedDict):
    """The bytes that are alive at one time, beside the weights."""

    fixed: int  # whatever the batch: cast or unpacked weights, and a gradient that is being made
    activations: int  # for each row
    logits: int  # for each row
    gradients: int  # those that the backward pass has finished


class Sizes(TypedDict):
    """Of some weights."""

    frozen: int  # bytes
    trained: int  # bytes
    trained_parameters: int


class Trace(TypedDict):
    model: Sizes
    layer: Sizes  # the largest
    embedding: Sizes
    head: Sizes  # nothing, if it is tied to the embedding
    largest_weight: int  # parameters
    training: list[Moment]  # each moment that is the peak for some batch
    after_forward: Moment
    inference: list[Moment]
    layer_inputs: int  # bytes for each row, of all the layers
    is_eager: bool  # its attention
    may_chunk_loss: bool  # our own trainer does so for this architecture
    shapes: dict[str, list[int]]  # of the base model's weights


class Outcome(TypedDict):
    trace: Trace | None
    obstacle: str | None  # what fake tensors cannot do, although real ones may


MEMORY_TRACE: Worker[TraceRequest, Outcome] = Worker("tracing.trace")
