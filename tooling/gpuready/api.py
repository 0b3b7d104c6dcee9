"""The preflight as a function. `gpuready` exports this, and what a check of one's own needs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Literal

from gpuready.checks.facts import Facts, Options
from gpuready.checks.framework import Check, check
from gpuready.checks.preflight import run_preflight
from gpuready.errors import UserError
from gpuready.findings import Finding, Place, Report, failed, passed, skipped, warned
from gpuready.project import Project

__all__ = [
    "Facts", "Finding", "Place", "Report", "UserError", "check", "failed", "passed", "preflight",
    "skipped", "warned",
]  # fmt: skip


def preflight(
    config: str | os.PathLike[str] | None = None,
    *,
    device: Literal["cuda", "cpu"] = "cuda",
    python: str | os.PathLike[str] | None = None,
    quick: bool = False,
    only: Sequence[str] = (),
    ignore: Sequence[str] = (),
    strict: bool = False,
    checks: Sequence[Check[Facts]] = (),
) -> Report:
    """As `invoke preflight`, preferring the calling interpreter if it has torch.

    `checks` run after ours. A fault is in the report; only a bad argument raises UserError.
    """
    if device not in ("cuda", "cpu"):
        raise UserError(f"device cannot be {device!r}", "use cuda or cpu")
    options = Options(
        python=os.fspath(python) if python else None,
        device=device,
        quick=quick,
        only=(only,) if isinstance(only, str) else tuple(only),
        ignore=(ignore,) if isinstance(ignore, str) else tuple(ignore),
        strict=strict,
        prefer_own_python=True,
    )
    return run_preflight(
        Facts(Project.find(os.fspath(config) if config else None), options), checks
    )
