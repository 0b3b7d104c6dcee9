"""Building and running engines, and judging them with the preflight's check and report types."""

from gpuready.regression.session import regress

__all__ = ["regress"]
