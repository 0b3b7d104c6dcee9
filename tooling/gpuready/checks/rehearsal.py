"""Does the run's own command reach its end, on a small copy of the model?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gpuready.base.console import plural
from gpuready.checks.framework import check
from gpuready.checks.stopped import Stop
from gpuready.facts.commands import Commands
from gpuready.facts.options import Options
from gpuready.facts.rehearsal import Rehearsal
from gpuready.findings import Finding, passed, skipped, warned
from gpuready.observe.observation import Observation
from gpuready.observe.sandbox import can_confine
from gpuready.trainers.command.settings import place_of
from gpuready.trainers.trainer import Trainer

_SHOWN_STAGES = {
    "the first evaluation": "evaluates", "the first checkpoint": "saves", "resuming": "resumes",
    "the push": "pushes",
}  # fmt: skip


@check(
    "run.rehearsal",
    title="The run reaches its end on a small copy of the model",
    needs=["stack.works", "config.recipe", "gpu.kernel"],
    after=[
        "config.keys", "config.options", "config.gpu", "stack.model", "model.precision",
        "model.context", "model.targets", "model.settings", "model.template", "data.files",
        "data.rows", "data.template", "data.length", "data.tokens", "run.resume", "run.save",
        "host.device",
    ],
)  # fmt: skip
def runs(
    rehearsal: Rehearsal, trainer: Trainer, options: Options, commands: Commands
) -> Iterator[Finding]:
    if missing := trainer.missing(rehearsal.proofs.environment.packages):
        reason = f"a rehearsal needs {', '.join(missing)} on this machine too"
        yield skipped(reason, commands.install_missing(missing))
        return
    if rehearsal.may_write_anywhere and not (options.uncontained or can_confine()):
        reason = (
            "this system cannot keep a command from writing outside its folder, so it was not run"
        )
        yield skipped(reason, commands.ours("preflight", *options.run_flags, "--uncontained"))
        return
    if (seen := rehearsal.observation) is None:
        yield skipped(f"{trainer.title} has no command for this run that we can rehearse")
        return
    stop = Stop(seen, rehearsal, commands)
    first, *rest = [*stop.findings()] or [_passed(seen, rehearsal)]
    if first.status == "warn":
        first, rest = _passed(seen, rehearsal), [first, *rest]
    yield replace(first, figures={"rehearsal": _figures(seen)})
    yield from rest
    for failure in (t["resume_failure"] for t in seen.trainings if "resume_failure" in t):
        if not stop.excuse(failure):
            error = failure["error"]["text"]
            detail = f"the run could not be resumed from its first checkpoint: {error:.300}"
            yield warned("run.cannot-resume", detail, "rent a machine that will not be pre-empted")


def _figures(seen: Observation) -> dict[str, list[str]]:
    record = seen.record
    reached = [*record["reached"], *["the end"] * seen.is_complete]
    return {
        "reached": [stage for stage in dict.fromkeys(reached) if stage != "starting"],
        "substituted": record["substituted"],
        "writes": seen.writes,
        "sends": seen.sends,
        "unreached_lines": [
            f"{place_of((file, first))}" + (f"-{last}" if last > first else "")
            for file, spans in record["unreached"].items()
            for first, last in _joined(spans)
        ],
    }


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for first, last in sorted(spans):
        follows = joined and first <= joined[-1][1] + 1
        joined.append((joined.pop()[0] if follows else first, last))
    return joined


def _passed(seen: Observation, rehearsal: Rehearsal) -> Finding:
    record, count = seen.record, len(seen.trainings)
    done = [
        f"trains {plural(count, 'time')}" if count > 1 else "trains",
        *(verb for stage, verb in _SHOWN_STAGES.items() if stage in record["reached"]),
    ]
    model = f"a {record['layers']}-layer copy" if "layers" in record else "its own model"
    gist = f"{rehearsal.trainer.title} {', '.join(done)} and ends"
    detail = f"{gist}, on {model} on {rehearsal.hardware.local_device}"
    if seen.world_size > 1:
        detail += f", as one of {seen.world_size} processes"
    if read := record.get("rows_read"):
        detail += f", with a sample of {read[0]:,} of {read[1]:,} rows"
    if record["substituted"]:
        detail += f", without {', '.join(record['substituted'])}"
    return passed(detail, gist=gist)
