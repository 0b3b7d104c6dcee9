"""Keeping or building an older engine, and racing the new one against it."""

from __future__ import annotations

import shutil
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gpuready.base import process
from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write, replacing
from gpuready.engine.build import PROGRAM, build, source_folder
from gpuready.engine.record import Run
from gpuready.engine.runner import Engine, EngineFailed, Option
from gpuready.findings import Finding, failed, passed, skipped, warned
from gpuready.project import Project
from gpuready.regression.fixtures import Fixture
from gpuready.regression.speed import MARGIN, Change, race

_TINY_SECONDS, _REAL_SECONDS = 8, 45  # after which no further round begins
_ACCEPT = "fix the change, or accept it with --save-baseline"


@dataclass(frozen=True)
class Baseline:
    path: Path
    name: str


def _kept_path(project: Project, backend: str) -> Path:
    return project.state("baseline", backend) / PROGRAM


def save(project: Project, engine: Engine) -> None:
    """The program is kept, not its timings: those would not survive a change of machine or load."""
    with replacing(_kept_path(project, engine.backend)) as partial:
        shutil.copy(engine.path, partial)


def find(project: Project, backend: str, against: str | None) -> Baseline | None:
    if against:
        return Baseline(build(project, backend, sources=_check_out(project, against)).path, against)
    path = _kept_path(project, backend)
    return Baseline(path, "the saved baseline") if path.exists() else None


def _check_out(project: Project, ref: str) -> Path:
    """The engine's sources at a commit, leaving the working tree alone."""
    sources = source_folder()
    command = ["git", "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}:./"]
    if not (tree := process.run(command, cwd=sources)).ok:
        raise UserError(
            f"{ref} is not a git revision that holds {sources}",
            "name a commit, tag or branch of gpuready's own repository, or use --save-baseline",
        )
    folder = project.state("baseline", tree.stdout.strip())
    with tempfile.NamedTemporaryFile() as archive:
        command = ["git", "archive", "--format=tar", "-o", archive.name, tree.stdout.strip()]
        if not (done := process.run(command, cwd=sources.parent)).ok:
            raise UserError(f"git could not export {ref}: {done.tail()}")
        with tarfile.open(archive.name) as tar:
            for member in tar:
                if member.isfile() and (content := tar.extractfile(member)):
                    atomic_write(folder / member.name, content.read())
    return folder


def judge(new: Engine, baseline: Baseline, fixture: Fixture) -> Finding:
    old = Engine(baseline.path, new.backend, new.timeout)
    try:
        before = _counters(old, fixture)
    except UserError as error:
        return skipped(f"{baseline.name} cannot run this model: {error.message}", "save a new one")
    after = _counters(new, fixture)
    changed = {name: (n, after[name]) for name, n in before.items() if after.get(name, n) != n}
    counts = ", ".join(f"{name} went from {a:,} to {b:,}" for name, (a, b) in changed.items())
    if any(b > a for a, b in changed.values()):
        return failed("engine.more-work", f"against {baseline.name}, {counts}", _ACCEPT)

    changes = _race(old, new, fixture)
    detail = f"against {baseline.name}: " + "; ".join(f"{k} {v}" for k, v in changes.items())
    if any(change.answer == "slower" for change in changes.values()):
        return failed("engine.slower", detail, _ACCEPT)
    if any(change.high > MARGIN for change in changes.values()):  # it may yet be slower
        return skipped(detail, "run it again while the machine is quiet")
    if changed:
        return warned("engine.less-work", f"{detail}; {counts}", "keep it with --save-baseline")
    return passed(detail)


def _replay(engine: Engine, fixture: Fixture, **options: Option) -> Run:
    ids = fixture.ids if fixture.is_tiny else fixture.ids[:32]
    options["prompt_length"] = len(ids) // 2
    run = engine.run("replay", fixture.model, ids, options).checked().run
    if run.problems or not (run.prefills and run.decodes):
        raise EngineFailed(f"the telemetry of {engine.path} cannot be read")
    return run


def _counters(engine: Engine, fixture: Fixture) -> dict[str, int]:
    slots = fixture.source.experts // 2 or None
    streamed = _replay(engine, fixture, expert_slots=slots)
    runs = {"expert_misses": streamed, "expert_bytes_read": streamed}
    # Streamed experts are launched in the groups in which they arrive, and those vary by chance.
    if _total(streamed, "launches"):
        whole = _replay(engine, fixture) if slots else streamed
        if not _total(whole, "expert_misses"):
            runs["launches"] = whole
    return {name: _total(run, name) for name, run in runs.items()}


def _total(run: Run, counter: str) -> int:
    return sum(getattr(stage, counter) or 0 for stage in run.prefills + run.decodes)


def _race(old: Engine, new: Engine, fixture: Fixture) -> dict[str, Change]:
    def best_times(engine: Engine) -> dict[str, float]:
        # The tiny model's steps are too short to share out, and one thread is steadier.
        options = {"repeat": 9, "threads": 1} if fixture.is_tiny else {"repeat": 3}
        run = _replay(engine, fixture, **options)
        stages = {"decode": run.decodes, "prefill": run.prefills}
        return {name: min(stage.seconds for stage in stages[name]) for name in stages}

    seconds = _TINY_SECONDS if fixture.is_tiny else _REAL_SECONDS
    return race(lambda: best_times(old), lambda: best_times(new), seconds)
