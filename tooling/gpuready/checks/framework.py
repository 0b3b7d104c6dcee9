"""Declaring checks, and running them so that only a root cause fails."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar, cast, get_args

from gpuready.base.errors import EXIT_TERMINATED, UserError
from gpuready.base.suggestions import suggest
from gpuready.findings import Finding, Place, not_applicable, skipped_for
from gpuready.findings.finding import Status

CPU_RUN = not_applicable("the device is cpu")

FactsT = TypeVar("FactsT")
Judge = Callable[..., Finding | Iterable[Finding]]

# A check names its inputs as its parameters, and any other parameter gets all the facts. Each
# input is the attribute of that name, and comes with the check that must get through first.
INPUTS = {
    **dict.fromkeys(("project", "options", "on_gpu", "host", "gpus", "hardware")),
    "driver": None,  # a check that takes it does not apply to a run on the CPU
    **dict.fromkeys(("target_or_error", "any_python", "trainer", "reading", "commands")),
    **dict.fromkeys(
        ("interpreter", "environment", "kernels", "proofs", "sizing"), "python.version"
    ),
    "torch": "torch.installed",
    **dict.fromkeys(("plan", "recipe"), "config.recipe"),
    "model": "model.files",
    "tokenizer": "model.tokenizer",
    "data": "config.data",
    "rehearsal": "model.files",
    **dict.fromkeys(("observation", "training"), "run.rehearsal"),
    "findings": None,  # of the checks before it
}


@dataclass(frozen=True)
class Check(Generic[FactsT]):
    id: str
    judge: Judge
    # Checks that must have passed, warned or been beside the point, for this one to mean anything.
    needs: tuple[str, ...] = ()
    # Checks that explain this one's failure if they failed, but may have been skipped.
    after: tuple[str, ...] = ()
    title: str = ""  # what is true when it passes, in one line
    # Like `after`, but only their own failure counts, and not one that they were skipped for.
    unless_failed: tuple[str, ...] = ()
    inputs: tuple[str | None, ...] = (None,)  # None stands for all the facts
    is_slow: bool = False  # it waits for the others, and does not start if one of them fails

    def run(self, facts: FactsT, findings: Sequence[Finding] = ()) -> Finding | Iterable[Finding]:
        def given(name: str | None) -> object:
            return findings if name == "findings" else getattr(facts, name) if name else facts

        if "driver" in self.inputs and not given("on_gpu"):
            return CPU_RUN
        return self.judge(*map(given, self.inputs))


def check(
    check_id: str,
    *,
    title: str = "",
    needs: Sequence[str] = (),
    after: Sequence[str] = (),
    unless_failed: Sequence[str] = (),
    slow: bool = False,
) -> Callable[[Judge], Check[Any]]:
    """Turn a function that returns or yields findings into a check named `family.subject`."""

    def declare(judge: Judge) -> Check[Any]:
        inputs = tuple(
            name if name in INPUTS and "Facts" not in str(parameter.annotation) else None
            for name, parameter in inspect.signature(judge).parameters.items()
            if parameter.default is parameter.empty
        )
        implied = filter(None, (INPUTS[name] for name in inputs if name))
        needed = tuple(dict.fromkeys((*needs, *implied)))
        waits = (needed, tuple(after), title, tuple(unless_failed))
        return Check(check_id, judge, *waits, inputs or (None,), slow)

    return declare


def run_checks(
    checks: Sequence[Check[FactsT]],
    facts: FactsT,
    ignore: Collection[str] = (),
    *,
    delays: Callable[[Finding], bool] = lambda _: False,
) -> list[Finding]:
    """Each must come after those that it names. `delays` picks the faults that slow ones await."""
    late: set[str] = set()
    for item in checks:
        if item.is_slow or late & {*item.needs, *item.after, *item.unless_failed}:
            late.add(item.id)
    results: dict[str, list[Finding]] = {}
    obstacles: dict[str, Finding] = {}  # for each check that did not get through, the root of it
    for item in sorted(checks, key=lambda item: item.id in late):
        start = time.perf_counter()
        obstacle = _obstacle(item, results, obstacles)
        earlier = [finding for outcome in results.values() for finding in outcome]
        if item.is_slow and not obstacle:
            obstacle = next(
                (f for f in earlier if f.id not in late and f.blocks() and delays(f)), None
            )
        outcome = [_skip_for(obstacle)] if obstacle else _judge(item, facts, earlier)
        seconds = round((time.perf_counter() - start) / len(outcome), 4)
        results[item.id] = [
            replace(
                finding,
                id=item.id,
                title=item.title,
                seconds=seconds,
                ignored=finding.code in ignore,
            )
            for finding in outcome
        ]
        if root := obstacle or next(filter(_stops_dependants, results[item.id]), None):
            obstacles[item.id] = root
    return [finding for item in checks for finding in results[item.id]]


def require_distinct_ids(checks: Iterable[Check[FactsT]], taken: Iterable[str] = ()) -> None:
    """A second check's result would take the place of the first's."""
    seen = set(taken)
    for item in checks:
        if item.id in seen:
            raise UserError(
                f"two checks have the id {item.id}",
                "give yours an id of its own, such as team.rank",
            )
        seen.add(item.id)


def with_prerequisites(
    checks: Sequence[Check[FactsT]], wanted: Iterable[str]
) -> list[Check[FactsT]]:
    """The checks whose ids are wanted, and all that they rest on, in their own order."""
    ids = set(wanted)
    for item in reversed(checks):
        if item.id in ids:
            ids.update(item.needs, item.after, item.unless_failed)
    return [item for item in checks if item.id in ids]


def standing_alone(checks: Iterable[Check[FactsT]]) -> list[Check[FactsT]]:
    """Each then waits only for those of them that come before it."""
    alone: dict[str, Check[FactsT]] = {}
    for item in checks:
        waits = {
            name: tuple(other for other in getattr(item, name) if other in alone)
            for name in ("needs", "after", "unless_failed")
        }
        alone[item.id] = replace(item, **cast(Any, waits))
    return list(alone.values())


def _obstacle(
    item: Check[FactsT], results: dict[str, list[Finding]], obstacles: dict[str, Finding]
) -> Finding | None:
    for name in (*item.needs, *item.after):
        if name not in results:
            raise UserError(
                f"the check {item.id} needs {name}, which has not run", suggest(name, results)
            )
        if (root := obstacles.get(name)) and (name in item.needs or root.blocks()):
            return root
    found = (finding for name in item.unless_failed for finding in results[name])
    return next((finding for finding in found if finding.blocks()), None)


def _stops_dependants(finding: Finding) -> bool:
    return finding.status in ("fail", "error") or (finding.status == "skip" and finding.applies)


def _skip_for(root: Finding) -> Finding:
    return (
        replace(root, fix=None, figures={})
        if root.status == "skip"
        else skipped_for(root.code or root.id)
    )


def _judge(item: Check[FactsT], facts: FactsT, earlier: Sequence[Finding]) -> list[Finding]:
    try:
        outcome: object = item.run(facts, earlier)
        many = isinstance(outcome, Iterable) and not isinstance(outcome, str | bytes | dict)
        findings = list(cast("Iterable[object]", outcome)) if many else [outcome]
    except UserError as error:
        return [Finding(status="error", code=error.code, detail=error.message, fix=error.fix)]
    except (Exception, SystemExit) as error:  # a user's check that exits with 0 has not passed
        if isinstance(error, SystemExit) and error.code == EXIT_TERMINATED:
            raise
        detail = f"the check crashed: {type(error).__name__}: {error}"
        return [Finding(status="error", detail=detail, fix="report this, with --markdown output")]
    return list(map(_as_finding, findings)) or [
        Finding(status="error", detail="the check gave no result")
    ]


def _as_finding(value: object) -> Finding:
    if (
        isinstance(value, Finding)
        and value.status in get_args(Status)
        and isinstance(value.detail, str)
        and all(isinstance(text, str | None) for text in (value.code, value.fix))
        and all(isinstance(place, Place) for place in value.where)
    ):
        return value
    return Finding(
        status="error",
        detail=f"the check returned {value!r:.80}, which is not a well-formed finding",
        fix="return gpuready.passed(detail) or gpuready.failed(code, detail, fix), each as text",
    )
