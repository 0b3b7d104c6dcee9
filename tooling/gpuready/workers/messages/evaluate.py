"""Running a model on eval rows, without its adapter and then with it."""

from __future__ import annotations

from typing import TypedDict

from gpuready.workers.messages.training import ModelJob
from gpuready.workers.protocol import Worker


class EvaluateRequest(TypedDict):
    model: ModelJob
    adapter: str
    token_ids: list[int]  # that the embedding must grow to hold
    tokens: str  # a token store, with the sequences whose loss is wanted
    prompts: list[list[int]]
    max_new_tokens: int
    stop_ids: list[int]


class Evaluated(TypedDict):
    """One for the base model, then one for the tuned."""

    losses: list[float]  # for each sequence, summed over its trained tokens
    answers: list[list[int]]  # for each prompt, with the stop token if one came


EVALUATE: Worker[EvaluateRequest, Evaluated] = Worker("training.evaluate")
