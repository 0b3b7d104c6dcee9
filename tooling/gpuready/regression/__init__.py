"""Building and running engines, and judging them with the preflight's check and report types."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpuready.regression.session import regress

__all__ = ["regress"]


def __getattr__(name: str) -> Any:
    """On demand, so that `explain` can read `codes` without loading NumPy and the tokenizers."""
    if name == "regress":
        from gpuready.regression.session import regress

        return regress
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
