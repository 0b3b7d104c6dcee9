"""Which of the errors in a run's logs set off the others."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpuready.findings.logs.course import shape_of
from gpuready.findings.logs.events import Event
from gpuready.findings.logs.gpu_memory import GpuMemory, read_gpu_memory
from gpuready.findings.logs.lines import Line
from gpuready.findings.logs.log import Log
from gpuready.findings.signatures.readers import by_frames
from gpuready.findings.signatures.signature import UNKNOWN, Signature

_TELLING = 20  # characters of a message, before it quotes the data
_LAST_LINES = 25  # A message that more lines follow did not end the run.
_INTERRUPTED = "run.interrupted"
# torch only warns of these, and what then fails can say anything.
_WHY_NO_CUDA = ("driver.", "torch.driver-too-old", "torch.arch")
_ABOUT_GPUS = re.compile(r"cuda|gpu|nccl", re.I)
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
    memory: GpuMemory | None = None

    @property
    def code(self) -> str:
        return memory.code if (memory := self.memory) else self.root.code

    @property
    def meaning(self) -> str:
        if memory := self.memory:
            return memory.describe()
        signature = self.root.signature
        return signature.meaning if signature else "the run failed with an error that is new to us"

    @property
    def signature(self) -> Signature | None:
        """The root's, with what the message's own figures add."""
        signature = self.root.signature
        return signature and signature._replace(code=self.code, meaning=self.meaning)

    def fix(self, keys: Mapping[str, str] | None = None) -> str | None:
        """`keys` is a plan's. None where it depends on more than the message."""
        signature = self.root.signature
        return signature.fix(keys) if signature and signature.code == self.code else None


def find_cause(logs: Sequence[Log]) -> Diagnosis | None:
    """None if the logs show no failure."""
    endings = [_ending(log) for log in logs]
    events = [event for ending in endings for event in ending]
    roots = [root for pair in zip(logs, endings, strict=True) if (root := _root(*pair))]
    if len(roots) > 1:  # Between files, only clocks can say what came first.
        timed = all(root.line.time for root in roots)
        roots.sort(key=lambda root: root.line.time or "" if timed else root.code == _INTERRUPTED)
    root = _first(roots)
    root = _explained(root, events) if root else None
    root = next(filter(None, (_loss_trouble(log, root) for log in logs)), root)
    if root is None:
        return None
    links = [link for link in root.chain[-1:] if link.line != root.line]
    if not root.signature:
        root = replace(root, signature=by_frames(root.text, root.frames))
    followed: dict[Signature | str, Event] = {}  # the first of each kind
    for event in (*links, *filter(_fails, events)):
        before = event.source == root.source and event.position <= root.position
        again = event.signature and event.signature == root.signature
        if not again and event.line != root.line and (not before or _may_follow(event)):
            followed.setdefault(event.signature or event.line.text, event)
    memory = read_gpu_memory(root, logs) if root.code == "run.out-of-memory" else None
    return Diagnosis(root, tuple(followed.values()), memory)


def _ending(log: Log) -> list[Event]:
    """The errors that the run did not outlive, each chain of exceptions as its best link."""
    course = log.course
    went_on, finished = max(course.stepped_at, course.finished_at), course.has_finished
    events = _not_survived(log)
    late = [event for event in events if event.position > went_on]
    if finished:
        late = [event for event in late if _matters_after_the_end(event, log)]
    kept = set(late)
    failures = [event for event in kept if _fails(event)]
    if not finished:  # other ranks can log one more step
        kept |= {e for e in log.events if e.role == "fatal" and course.steps - e.steps_before <= 1}
    # Losses wait in stdout's buffer until the exit, so they can come after the crash.
    crashes = [e for e in events if e.kind == "uncaught" and e.position < went_on]
    if crashes and all(failure.is_vague for failure in failures):
        last = crashes[-1]
        bar_before = course.count and course.count.at < last.position
        all_flushed = bar_before and course.steps and not last.steps_before
        went_no_further = course.moved_at < last.position and not course.reached_its_end
        if all_flushed or (not finished and (failures or went_no_further)):
            kept |= {e for e in log.events if e.steps_before == last.steps_before}
    return [_best_link(event) for event in log.events if event in kept]


def _not_survived(log: Log) -> list[Event]:
    """Libraries and scripts print errors that they have caught, and go on: some again and again."""
    went_on = max(log.course.moved_at, log.course.stepped_at)
    caught = {
        event: event.frames or event.signature or shape_of(event.line.text)[:_TELLING]
        for event in log.events
        if event.role == "error" and not (event.entry or event.line.rank)
    }
    before = Counter(kind for event, kind in caught.items() if event.position < went_on)
    return [
        event
        for event in log.events
        if event not in caught
        or (
            before[caught[event]] < 2
            and not (event.is_exception and event.position < log.course.moved_at)
        )
    ]


def _matters_after_the_end(event: Event, log: Log) -> bool:
    """Saving can still fail, but clean-up is noisy."""
    if event.kind == "uncaught" or (event.kind == "message" and event.role != "error"):
        return True
    known = event.kind == "message" and event.code != UNKNOWN
    return (event.kind == "raised" or known) and event.position > log.course.saved_at


def _best_link(event: Event) -> Event:
    """The innermost of those that say most, under the frames that led to it."""
    links = [event, *event.chain]
    best = min(
        links, key=lambda link: (link.code == UNKNOWN, link.role == "symptom", link.is_broad)
    )
    if not event.chain:
        return event
    outer = () if best is links[-1] else links[-1].frames[:-1]
    return replace(best, kind=event.kind, frames=outer + best.frames, chain=event.chain)


def _may_follow(event: Event) -> bool:
    return event.role == "symptom" or bool(event.signature and event.signature.unless)


def _fails(event: Event) -> bool:
    return event.is_exception or (event.kind == "message" and event.role != "error")


def _root(log: Log, events: Sequence[Event]) -> Event | None:
    failures = [event for event in events if _fails(event)]
    if any(event.kind == "uncaught" and event.role != "symptom" for event in failures):
        failures = [event for event in failures if event.kind != "raised"]
    if first := _first(failures):
        # The driver's word comes late, and a failing GPU raises errors of every kind.
        broken = (event for event in failures if event.code == "gpu.unhealthy")
        return first if first.signature else next(broken, first)
    # Nothing was raised: the text is a part of a log, or the program reported its own error.
    course = log.course
    ended_at = course.saved_at if course.has_trained else 0
    since = max(ended_at, course.moved_at, course.last_at - _LAST_LINES)
    late = [event for event in events if event.position >= since]
    said = [event for event in late if event.kind == "message"]
    stopped = [event for event in events if event.code == _INTERRUPTED]
    warned = [event for event in late if event.signature and not course.has_trained]
    unknown = [] if course.reached_its_end else said
    return next(iter([*filter(lambda e: e.signature, said), *stopped, *warned, *unknown]), None)


def _first(failures: Sequence[Event]) -> Event | None:
    return min(
        failures, key=lambda e: (e.role == "symptom") * (1 + (e.code == UNKNOWN)), default=None
    )


def _explained(root: Event, events: Sequence[Event]) -> Event:
    """Go from a vague error to the one that accounts for it, for as long as there is one."""
    seen = [root]
    while better := [e for e in events if e not in seen and _explains(e, seen[-1], seen)]:
        seen.append(
            min(better, key=lambda e: (not e.is_exception and not e.signature, _may_follow(e)))
        )
    return seen[-1]


def _explains(event: Event, vague: Event, seen: Sequence[Event]) -> bool:
    if event.role == "symptom" or any(event.signature == earlier.signature for earlier in seen):
        return False
    if vague.signature is None:
        return event.code.startswith(_WHY_NO_CUDA) and bool(_ABOUT_GPUS.search(vague.text))
    if not _may_follow(vague):
        return False
    if not vague.is_vague:
        codes = vague.signature.unless
        same = event.code == vague.code
        return event.code.startswith(codes) and not (same and _may_follow(event))
    if event.kind == "advisory" and not event.code.startswith((_INTERRUPTED, *_WHY_NO_CUDA)):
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
