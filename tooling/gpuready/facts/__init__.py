"""All that a check may ask for, each fact gathered once and only on demand."""

from gpuready.facts.facts import Facts
from gpuready.facts.options import Options

__all__ = ["Facts", "Options"]
