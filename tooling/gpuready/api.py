"""The preflight as a function. `gpuready` exports this, and what a check of one's own needs."""

from __future__ import annotations

import json as json_module
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpuready import findings
from gpuready.base.errors import UserError
from gpuready.base.files import discard_report
from gpuready.checks.framework import Check, check
from gpuready.checks.preflight import run_preflight
from gpuready.facts import Facts
from gpuready.findings import Finding, Place, failed, passed, skipped, warned
from gpuready.plan.run_plan import RunPlan
from gpuready.project import Project
from gpuready.report.output import as_text, write_junit
from gpuready.tasks import torchrun
from gpuready.tasks.diagnose import read_options

__all__ = [
    "Facts", "Finding", "Place", "Report", "RunPlan", "UserError", "check", "failed", "passed",
    "preflight", "skipped", "warned",
]  # fmt: skip


@dataclass(frozen=True)
class Report(findings.Report):
    """`print` shows it as the command would."""

    json: bool = False
    markdown: bool = False
    verbose: bool = False

    @property
    def ready(self) -> bool:
        return self.verdict == "ready"

    def exit_unless_ready(self) -> None:
        """For the top of a training script: show the report and exit with its code."""
        if not self.ready:
            print(self, file=sys.stderr)
            raise SystemExit(self.exit_code)

    def __str__(self) -> str:
        return as_text(
            self, json=self.json, markdown=self.markdown, verbose=self.verbose, colour=False
        )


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
    for_gpu: str | None = None,
    trainer: str | None = None,
    method: str | None = None,
    price: float | None = None,
    prices: str | os.PathLike[str] | None = None,
    set: Mapping[str, object] | Sequence[str] = (),
    command: Sequence[str] = (),
    uncontained: bool = False,
    verbose: bool = False,
    json: bool = False,
    markdown: bool = False,
    junit: str | os.PathLike[str] | None = None,
    **cluster: str | int | None,
) -> Report:
    """As `invoke preflight`, preferring the calling interpreter if it has torch.

    `command` has the words after `--`.
    `set` is a mapping or "key=value" strings, and `cluster` has torchrun's flags, such as
    `nproc_per_node`. `checks` run after ours. `verbose`, `json` and `markdown` choose how the
    report prints; nothing is printed for you.
    A fault is in the report; only a bad argument raises UserError.
    """
    for item in checks:
        if not isinstance(item, Check):
            raise UserError(
                f"{item!r:.60} is not a check", 'put @gpuready.check("family.name") above it'
            )
    if unknown := next((name for name in cluster if name not in torchrun.HELP), None):
        raise TypeError(f"preflight() got an unexpected keyword argument {unknown!r}")
    discard_report(Path(junit) if junit else None)
    options = read_options(
        python=os.fspath(python) if python else None,
        device=device,
        quick=quick,
        only=",".join(_listed(only)),
        ignore=",".join(_listed(ignore)),
        strict=strict,
        for_gpu=for_gpu,
        price=None if price is None else str(price),
        prices=os.fspath(prices) if prices else None,
        cluster={name: str(value) for name, value in cluster.items() if value is not None},
        uncontained=uncontained,
        prefer_own_python=True,
    )
    overrides = _as_flags(set) if isinstance(set, Mapping) else _listed(set)
    project = Project.find(os.fspath(config) if config else None, trainer, method, overrides)
    project = project.running(command) if command else project
    found = run_preflight(Facts(project, options), checks)
    if junit:
        write_junit(found, Path(junit))
    return Report(**vars(found), json=json, markdown=markdown, verbose=verbose)


def _listed(words: Sequence[str]) -> Sequence[str]:
    return (words,) if isinstance(words, str) else words


def _as_flags(values: Mapping[str, object]) -> list[str]:
    """JSON is YAML too."""
    return [f"{key}={json_module.dumps(value, default=str)}" for key, value in values.items()]
