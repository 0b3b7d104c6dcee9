"""Timing the parts of a training step."""

from __future__ import annotations

from typing import TypedDict

from gpuready.workers.messages.training import Dtype, ModelJob
from gpuready.workers.protocol import Worker


class TimingRequest(TypedDict):
    model: ModelJob
    weights: Dtype
    layers: int  # of the real width
    rows: int
    length: int
    # The output layer is timed apart, for this many tokens and this much of the vocabulary.
    head_tokens: int
    vocabulary: int
    forward_passes: int  # without gradients, beside the one that trains


class Timing(TypedDict):
    """Seconds, for one batch."""

    layers: float
    head: float
    optimizer: float  # one update of those layers


TIMING: Worker[TimingRequest, Timing] = Worker("timing")
