"""Choosing the eval rows."""

from __future__ import annotations

import math
from array import array

import numpy as np
from numpy.typing import NDArray

from gpuready.data.conversation import category_of, digest, prompt_digest
from gpuready.data.record import Row


class Splitter:
    """Rows with the same prompt form a group, and each category gives its lowest-hashed groups.

    A group's hash never changes, so new rows only move the few groups at a category's boundary.
    """

    def __init__(self, share: float, seed: int):
        self._share, self._seed = share, seed
        self._groups = array("Q")
        self._categories = array("Q")

    def add(self, row: Row) -> None:
        self._groups.append(prompt_digest(row, self._seed))
        self._categories.append(digest(category_of(row).encode(), self._seed))

    def eval_rows(self) -> NDArray[np.bool_]:
        """For each row added, whether it goes to the eval set."""
        _, first, group_of_row, sizes = np.unique(
            np.asarray(self._groups), return_index=True, return_inverse=True, return_counts=True
        )
        categories = np.asarray(self._categories)[first]
        chosen = np.zeros(len(sizes), dtype=bool)
        order = np.argsort(categories, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(categories[order])) + 1):
            if len(members):
                # Rounding by the category's own hash keeps the share when categories are tiny.
                rounding = int(categories[members[0]]) / 2**64
                quota = math.floor(self._share * sizes[members].sum() + rounding)
                chosen[members] = np.cumsum(sizes[members]) - sizes[members] / 2 < quota
        if self._share and len(sizes) > 1 and not chosen.any():
            chosen[sizes.argmin()] = True
        if len(sizes) and chosen.all():
            chosen[sizes.argmax()] = False
        return chosen[group_of_row]
