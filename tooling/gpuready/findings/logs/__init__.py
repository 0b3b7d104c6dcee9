"""Reading any trainer's output, and finding in it why the run failed."""

from __future__ import annotations

import io

from gpuready.findings.logs.cause import Diagnosis, find_cause
from gpuready.findings.logs.log import read_log


def cause_in(output: str) -> Diagnosis | None:
    """For a command's whole output. None if it shows no failure."""
    return find_cause([read_log(io.BytesIO(output.encode(errors="replace")), "output")])
