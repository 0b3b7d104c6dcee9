"""The preflight as a function. `gpuready` exports this, and what a check of one's own needs."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Literal

from gpuready import findings
from gpuready.base.errors import UserError
from gpuready.checks.facts import Facts, Options
from gpuready.checks.framework import Check, check
from gpuready.checks.preflight import run_preflight
from gpuready.findings import Finding, Place, failed, passed, skipped, warned
from gpuready.project import Project
from gpuready.report.terminal import render

__all__ = [
    "Facts", "Finding", "Place", "Report", "UserError", "check", "failed", "passed", "preflight",
    "skipped", "warned",
]  # fmt: skip


class Report(findings.Report):
    """`print` shows the table."""

    @property
    def ready(self) -> bool:
        return self.verdict == "ready"

    def exit_unless_ready(self) -> None:
        """For the top of a training script: show the report and exit with its code."""
        if not self.ready:
            print(self, file=sys.stderr)
            raise SystemExit(self.exit_code)

    def __str__(self) -> str:
        return render(self)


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
    for item in checks:
        if not isinstance(item, Check):
            raise UserError(
                f"{item!r:.60} is not a check", 'put @gpuready.check("family.name") above it'
            )
    options = Options(
        python=os.fspath(python) if python else None,
        device=device,
        quick=quick,
        only=(only,) if isinstance(only, str) else tuple(only),
        ignore=(ignore,) if isinstance(ignore, str) else tuple(ignore),
        strict=strict,
        prefer_own_python=True,
    )
    project = Project.find(os.fspath(config) if config else None)
    return Report(**vars(run_preflight(Facts(project, options), checks)))
