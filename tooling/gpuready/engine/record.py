"""What any engine said about one run. None means that it did not say."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct, field

Count = Annotated[int, Meta(ge=0, lt=2**62)]


class Stage(Struct, frozen=True, kw_only=True):
    """One prefill or one decode."""

    tokens: Count
    seconds: Annotated[float, Meta(ge=0)]
    tok_s: Annotated[float, Meta(ge=0)]
    # Elapsed seconds by activity. They should add up to `seconds`, each within `timer_step`.
    profile: dict[str, float] = field(default_factory=dict)
    timer_step: float = 1e-7
    latency_ms: dict[str, float] = field(default_factory=dict)
    expert_hits: Count | None = None
    expert_misses: Count | None = None
    expert_bytes_read: Count | None = None
    stated_hit_rate: float | None = None  # from an engine that gives no counts
    launches: Count | None = None
    synchronizations: Count | None = None  # times that the host waited for the device

    @property
    def hit_rate(self) -> float | None:
        if self.expert_hits is not None and (uses := self.expert_hits + (self.expert_misses or 0)):
            return self.expert_hits / uses
        return self.stated_hit_rate

    @property
    def disk_wait_share(self) -> float | None:
        total = sum(self.profile.values())
        return self.profile["disk_wait"] / total if "disk_wait" in self.profile and total else None


class Run(Struct, frozen=True, kw_only=True):
    engine: str
    mode: str | None = None
    architecture: str | None = None
    backend: str | None = None
    kernels: str | None = None
    threads: Count | None = None
    vocab: Count | None = None
    layers: Count | None = None
    routed_layers: Count | None = None
    experts: Count | None = None
    expert_slots: Count | None = None
    expert_cache_bytes: Count | None = None
    dense_tensors: Count | None = None
    dense_bytes: Count | None = None
    load_seconds: float | None = None
    device: str | None = None
    resident_tensors: Count | None = None
    resident_bytes: Count | None = None
    prefills: tuple[Stage, ...] = ()
    decodes: tuple[Stage, ...] = ()
    tokens: tuple[int, ...] = ()
    text: str | None = None  # from an engine that prints no token ids
    # Teacher forcing against the engine's own reference: (right, total), and what it got wrong.
    matches: tuple[int, int] | None = None
    mismatches: dict[int, int] = field(default_factory=dict)
    stop_reason: str | None = None
    peak_memory_bytes: Count | None = None
    # How the output was garbled or cut off. Parsers never raise.
    problems: tuple[str, ...] = ()

    @property
    def stage(self) -> Stage | None:
        """The one that best describes the run: its fastest decode, else its fastest prefill."""
        return fastest(self.decodes) or fastest(self.prefills)


def fastest(stages: tuple[Stage, ...]) -> Stage | None:
    """Other programs can only slow a repeat down, so the fastest is the truest."""
    return max(stages, key=lambda stage: stage.tok_s, default=None)
