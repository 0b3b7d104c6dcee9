"""Which of the errors in a run's logs set off the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpuready.findings.logs.gpu_memory import GpuMemory, read_gpu_memory
from gpuready.findings.logs.lines import Line
from gpuready.findings.logs.log import Event, Log
from gpuready.findings.signatures.signature import ANYTHING, UNKNOWN, Signature

_INTERRUPTED = "run.interrupted"
_LOSS_TROUBLE = {
    "loss": Signature("run.diverged", "the loss became NaN, infinite or zero, and stayed so", ()),
    "gradients": Signature("run.diverged", "the gradients became NaN, and stayed so", ()),
    "zero": Signature(
        "data.truncated",
        "the loss was zero from the start, so no token is trained, as when answers are cut off",
        (),
        "raise {max_seq_length}, and see that the labels of the answers are not all masked",
    ),
}


@dataclass(frozen=True)
class Diagnosis:
    root: Event
    followed: tuple[Event, ...] = ()

    @property
    def memory(self) -> GpuMemory | None:
        return read_gpu_memory(self.root.text) if self.root.code == "run.out-of-memory" else None

    @property
    def code(self) -> str:
        return memory.code if (memory := self.memory) else self.root.code

    @property
    def meaning(self) -> str:
        if memory := self.memory:
            return memory.describe()
        signature = self.root.signature
        return signature.meaning if signature else "the run failed with an error that is new to us"

    def fix(self, keys: Mapping[str, str] | None = None) -> str | None:
        """`keys` is a plan's. None where it depends on more than the message."""
        signature = self.root.signature
        return signature.fix(keys) if signature and signature.code == self.code else None


def find_cause(logs: Sequence[Log]) -> Diagnosis | None:
    """None if the logs show no failure."""
    endings = [_ending(log) for log in logs]
    events = [event for ending in endings for event in ending]
    roots = [root for ending in endings if (root := _root(ending))]
    if len(roots) > 1:  # Between files, only clocks can say what came first.
        timed = all(root.line.time for root in roots)
        roots.sort(key=lambda root: root.line.time or "" if timed else root.code == _INTERRUPTED)
    root = _first(roots)
    root = _explained(root, events) if root else None
    root = next(filter(None, (_loss_trouble(log, root) for log in logs)), root)
    if root is None:
        return None
    followed = {
        event.signature or event.line.text: event
        for event in reversed(events)
        if _fails(event)
        and event.line != root.line
        and (event.signature != root.signature or not event.signature)
        and (event.source != root.source or event.position > root.position or event.role != "error")
    }
    return Diagnosis(root, tuple(sorted(followed.values(), key=events.index)))


def stopped_short(log: Log) -> bool:
    """It was training, and says neither that it finished nor why not."""
    if log.finished_at > log.stepped_at or not log.steps:
        return False
    if log.bar and log.bar[0] >= log.bar[1] and log.bar_at >= log.stepped_at - 1:
        return False
    return log.saved_at < log.stepped_at or bool(log.bar and log.bar[0] < log.bar[1])


def _ending(log: Log) -> list[Event]:
    """The errors that the run did not outlive, each chain of exceptions as its best link."""
    went_on = max(log.stepped_at, log.finished_at)
    finished = log.finished_at > log.stepped_at

    def outlived(event: Event) -> bool:
        if event.kind == "uncaught":
            # Losses wait in stdout's buffer until the exit, so they can come after the crash.
            buffered = 0 < log.bar_at < event.position and log.steps and not event.steps_before
            return finished and event.position < went_on and not buffered
        if finished:
            harmless = event.kind == "advisory" or (not event.is_exception and not _fails(event))
            return harmless or event.position < max(went_on, log.saved_at * event.is_exception)
        return event.position < went_on

    live = [event for event in log.events if not outlived(event)]
    # A crash before the last losses counts only if all that comes after could have followed.
    last = [event for event in live if event.position > went_on]
    if any(_fails(event) and not _follows_anything(event) for event in last):
        live = last
    if not finished:
        # Other ranks can log one more step.
        near = (e for e in log.events if e.role == "fatal" and log.steps - e.steps_before <= 1)
        latest = max((event.steps_before for event in live if event not in last), default=0)
        kept = {*near, *(event for event in live if event.steps_before >= latest)}
        live = [event for event in log.events if event in kept]
    return [_best_link(event) for event in live]


def _best_link(event: Event) -> Event:
    links = [event, *event.chain]
    best = min(links, key=lambda link: (link.code == UNKNOWN, link.role == "symptom"))
    return replace(best, kind=event.kind) if best is not event else event


def _is_vague(event: Event) -> bool:
    return event.role == "symptom" or bool(event.signature and event.signature.unless)


def _follows_anything(event: Event) -> bool:
    return event.role == "symptom" or bool(event.signature and event.signature.unless == ANYTHING)


def _fails(event: Event) -> bool:
    return event.is_exception or (event.kind == "message" and event.role != "error")


def _root(events: Sequence[Event]) -> Event | None:
    failures = [event for event in events if _fails(event)]
    if any(event.kind == "uncaught" and event.role != "symptom" for event in failures):
        failures = [event for event in failures if event.kind != "raised"]
    if first := _first(failures):
        # The driver's word comes late, and a failing GPU raises errors of every kind.
        broken = (event for event in failures if event.code == "gpu.unhealthy")
        return first if first.signature else next(broken, first)
    # Nothing was raised: the text is a part of a log, or the program reported its own error.
    known = [event for event in events if event.signature and event.steps_before == 0]
    known += [event for event in events if event.code == _INTERRUPTED]
    said = [event for event in events if event.kind == "message"]
    return next(iter([*filter(lambda e: e.signature, said), *known, *said]), None)


def _first(failures: Sequence[Event]) -> Event | None:
    return min(
        failures, key=lambda e: (e.role == "symptom") * (1 + (e.code == UNKNOWN)), default=None
    )


def _explained(root: Event, events: Sequence[Event]) -> Event:
    """Go from a vague error to the one that accounts for it, for as long as there is one."""
    seen = [root]
    while better := [e for e in events if e not in seen and _explains(e, seen[-1], seen)]:
        seen.append(
            min(better, key=lambda e: (not e.is_exception and not e.signature, _is_vague(e)))
        )
    return seen[-1]


def _explains(event: Event, vague: Event, seen: Sequence[Event]) -> bool:
    if not _is_vague(vague) or event.role == "symptom":
        return False
    if any(event.signature == earlier.signature for earlier in seen):
        return False
    assert vague.signature is not None
    if not _follows_anything(vague):
        codes = vague.signature.unless
        same = event.code == vague.code
        return event.code.startswith(codes) and not (same and _is_vague(event))
    if event.kind == "advisory" and event.code != _INTERRUPTED:
        return False
    later = event.source == vague.source and event.position > vague.position
    if vague.role == "symptom":
        return bool(event.signature) or event.is_exception or (vague.code == UNKNOWN and not later)
    if event.code == vague.code and event.signature:
        return not later
    if later and (
        event.code == _INTERRUPTED or (event.code == UNKNOWN and _same_rank(event, vague))
    ):
        return False  # a hung job runs into its time limit, and a failed process fails again
    if later and event.role == "fatal" and event.signature and event.signature.unless:
        return event.line.named_rank not in (None, vague.line.named_rank)
    return bool(event.signature) or event.is_exception


def _same_rank(one: Event, other: Event) -> bool:
    return one.line.rank == other.line.rank


def _loss_trouble(log: Log, root: Event | None) -> Event | None:
    """A loss that went wrong earlier outranks whatever ended the run."""
    if (trouble := log.losses.trouble) is None:
        return None
    if root and not trouble.lasted:
        unexplained = root.code in (UNKNOWN, _INTERRUPTED) and trouble.kind != "gradients"
        if not unexplained:
            return None
    masked = [event for event in log.events if event.code == "data.truncated"]
    if masked and log.losses.never_learnt:
        return masked[0]
    return noted(log, trouble.line, _LOSS_TROUBLE[trouble.kind])


def noted(log: Log, line: Line, signature: Signature) -> Event:
    """A cause that no single message states."""
    return Event(log.source, line, 0, "message", signature, 0)
