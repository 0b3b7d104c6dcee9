"""Every regression's speeds, in a file that is only ever appended to."""

from __future__ import annotations

import contextlib
import os
import shutil
from datetime import datetime, timezone
from typing import Literal

import msgspec

from gpuready.base import process, system
from gpuready.base.files import locked
from gpuready.base.version import __version__
from gpuready.engine.build import source_folder
from gpuready.engine.record import Run, fastest
from gpuready.project import Project


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    schema: Literal[1] = 1
    time: str
    machine: str
    commit: str
    model: str
    quant: str | None
    engine: str
    backend: str | None
    decode_tok_s: float
    prefill_tok_s: float | None

    @property
    def series(self) -> tuple[str | None, ...]:
        return self.machine, self.model, self.quant, self.engine, self.backend


def record(project: Project, model: str, quant: str | None, run: Run) -> list[Entry]:
    """Add a run that decoded, and return the entries that compare with it, oldest first."""
    prefill = fastest(run.prefills)
    entry = Entry(
        time=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        machine=", ".join(filter(None, [_processor(), run.device])),
        commit=_commit(),
        model=model,
        quant=quant,
        engine=run.engine,
        backend=run.backend,
        decode_tok_s=max(stage.tok_s for stage in run.decodes),
        prefill_tok_s=prefill.tok_s if prefill else None,
    )
    path = project.state("regression") / "history.jsonl"
    with locked(path.with_suffix(".lock"), "writing the history"), path.open("a+b") as file:
        file.seek(0)
        earlier = file.read()
        # A crash may have left half a line, which must not swallow this one.
        start = b"\n" if earlier and not earlier.endswith(b"\n") else b""
        file.write(start + msgspec.json.encode(entry) + b"\n")
    entries = []
    for line in earlier.splitlines():
        with contextlib.suppress(ValueError):  # half a line, or another schema
            entries.append(msgspec.json.decode(line, type=Entry))
    return [other for other in [*entries, entry] if other.series == entry.series]


def _processor() -> str:
    """Not the host name, which a rented machine changes at every start."""
    return f"{system.processor_name()}, {os.cpu_count()} cores"


def _commit() -> str:
    sources = source_folder()
    if shutil.which("git") and (sources.parent / ".git").exists():
        described = process.run(["git", "describe", "--always", "--dirty"], cwd=sources)
        if described.ok:
            return described.stdout.strip()
    return __version__
