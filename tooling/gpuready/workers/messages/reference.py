"""The logits that the engine is judged against."""

from __future__ import annotations

from pathlib import Path
from typing import TypedDict

from gpuready.workers.protocol import Worker


class _Prompt(TypedDict):
    folder: str | Path
    ids: list[int]


class ReferenceJob(_Prompt, total=False):
    quant: str
    routers: list[str]  # how the names of parameters end that are never rounded
    out: str | Path  # where the logits are saved
    # More prompts. Their logits follow, at every nth position counted back from the last.
    rows: list[list[int]]
    every: int
    greedy: int  # how many tokens to add


# It answers each job with the tokens that it added.
REFERENCE: Worker[list[ReferenceJob], list[int]] = Worker("reference")
