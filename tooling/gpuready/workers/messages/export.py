"""Merging an adapter into its model."""

from __future__ import annotations

from typing import TypedDict

from gpuready.workers.protocol import Worker


class MergeRequest(TypedDict):
    base: str
    adapter: str
    out: str
    dtype: str
    ids: list[int]
    trust_remote_code: bool


class Merged(TypedDict):
    error_share: float


MERGE: Worker[MergeRequest, Merged] = Worker("training.merge")
