"""The files that a run reads and writes, which are what must be copied to a machine and back."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from gpuready.base.commands import short_path
from gpuready.facts import Facts
from gpuready.findings import Finding
from gpuready.plan.run_plan import RunPlan
from gpuready.project import STATE_FOLDER


def files_of(facts: Facts, plan: RunPlan, findings: Sequence[Finding]) -> dict[str, list[str]]:
    """As far as the checks that ran have shown them. What comes from the Hub is not listed."""
    project = facts.project
    named = (plan.data_cache, plan.resuming.checkpoint if plan.resuming else None)
    inputs, outputs = facts.trainer.paths()
    reads: list[str | Path | None] = [project.recipe_path, *inputs]
    reads += [project.resolve(plan.base_model.value), *(s.value for s in named if s)]
    writes = [short_path(path) for path in (plan.output_dir.value, *outputs)]
    if any(f.id == "data.rows" and f.status in ("pass", "warn") for f in findings):
        reads += (file for scan in facts.data.scans for file in scan.summary.files)
    if any("rehearsal" in finding.figures for finding in findings):
        seen = facts.observation
        reads += (name for name in seen.inputs if _is_users(Path(name), facts))
        changes = (
            re.fullmatch(r"(?:created|changed) (.+?)(?:/ \(\d+ files\))?", w) for w in seen.writes
        )
        writes += (change[1] for change in changes if change)
    found = (short_path(os.path.normpath(path)) for path in reads if path and os.path.exists(path))
    return {"reads": sorted({*found} - {".", writes[0]}), "writes": list(dict.fromkeys(writes))}


def _is_users(file: Path, facts: Facts) -> bool:
    is_installed = file.is_relative_to(facts.interpreter.prefix) or STATE_FOLDER in file.parts
    return file.is_relative_to(facts.project.root) and not is_installed
