"""Merging an adapter into its model."""

from __future__ import annotations

from typing import TypedDict

from gpuready.workers.protocol import Worker


class MergeRequest(TypedDict):
    base: str
    files: list[str]  # the base's weights
    adapter: str
    out: str  # holds the base's config.json already
    compute_dtype: str
    dtype: str
    cast: bool  # whether `dtype` also replaces the types of the base's odd tensors
    ids: list[int]
    pins_tokenizer: bool  # it was trained on tokenizer.json as it is, which AutoTokenizer must use
    token_ids: list[int]  # that the embedding must grow to hold
    trust_remote_code: bool


class Merged(TypedDict):
    """Distances from the logits of base plus adapter, as shares of their length."""

    effect_share: float  # of the base model alone
    merge_error_share: float  # of the merged model in memory
    error_share: float  # of what was saved
    splits_alike: bool  # false if the tokenizer could not be pinned


MERGE: Worker[MergeRequest, Merged] = Worker("training.merge")
