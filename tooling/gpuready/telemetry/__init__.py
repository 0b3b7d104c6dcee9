"""Any engine's output as one typed record, with one parser for each engine.

The names here are the interface of colibri's regression tests, which so run on either engine.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gpuready.telemetry.interface import disk_wait_share, parse_run, tf_agreement
from gpuready.telemetry.thresholds import read_thresholds

if TYPE_CHECKING:
    from gpuready.telemetry.colibri_style import run_engine

    TINY_TOK_S_FLOOR: float
    MAX_DISK_WAIT_SHARE: float
    MIN_CPU_CUDA_AGREEMENT: float

__all__ = [
    "MAX_DISK_WAIT_SHARE",
    "MIN_CPU_CUDA_AGREEMENT",
    "TINY_TOK_S_FLOOR",
    "disk_wait_share",
    "parse_run",
    "run_engine",
    "tf_agreement",
]


def __getattr__(name: str) -> Any:
    """On demand: parsing a log needs no NumPy, and a bad variable must not break an import."""
    if name == "run_engine":
        from gpuready.telemetry.colibri_style import run_engine

        return run_engine
    if name in __all__:
        return getattr(read_thresholds(), name.lower())
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
