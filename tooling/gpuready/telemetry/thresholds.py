"""The three limits that users may move: by environment variable, else in the recipe."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpuready.base.errors import UserError

if TYPE_CHECKING:
    from gpuready.recipe.schema import Recipe

_VARIABLES = {
    "tiny_tok_s_floor": ("COLI_TINY_TOK_S_FLOOR", math.inf),
    "max_disk_wait_share": ("COLI_MAX_DISK_WAIT_SHARE", 1),
    "min_cpu_cuda_agreement": ("COLI_MIN_CPU_CUDA_AGREE", 1),
}


@dataclass(frozen=True)
class Thresholds:
    tiny_tok_s_floor: float = 20
    max_disk_wait_share: float = 0.20
    min_cpu_cuda_agreement: float = 0.70


def read_thresholds(recipe: Recipe | None = None) -> Thresholds:
    values = {}
    for name, (variable, highest) in _VARIABLES.items():
        if text := os.environ.get(variable):
            values[name] = _number(variable, text, highest)
        elif recipe and (value := getattr(recipe.engine.thresholds, name)) is not None:
            values[name] = value
    return Thresholds(**values)


def _number(variable: str, text: str, highest: float) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= highest:
        raise UserError(f"{variable} is {text!r}", f"set it to a number from 0 to {highest}")
    return value
