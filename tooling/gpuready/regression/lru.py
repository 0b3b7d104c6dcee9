"""The expert cache's counts, beside those of a plain LRU list that is fed the same routing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpuready.base.console import plural
from gpuready.engine.bench import random_ids
from gpuready.engine.runner import Engine
from gpuready.regression import probe
from gpuready.regression.adapter import Claim

_PROMPT, _REPEATS = 3, 2


def misses(requests: Sequence[Sequence[int]], slots: int) -> Iterator[int]:
    """For each request. It uses its cached experts first, so that it evicts none that it needs."""
    held: list[int] = []  # the oldest first
    for request in requests:
        hits = [expert for expert in request if expert in held]
        missing = [expert for expert in request if expert not in held]
        held = [*(expert for expert in held if expert not in hits), *hits, *missing][-slots:]
        yield len(missing)


def claims(engine: Engine) -> Iterator[Claim]:
    """With fewer slots than a token needs, with some, with all but one, and with all."""
    ids = random_ids(min(probe.length_for(engine) // 4, 300), probe.VOCAB)
    stages = [[ids[:_PROMPT]], [[token] for token in ids[_PROMPT:]]] * _REPEATS
    batches = [batch for stage in stages for batch in stage]
    layers = [probe.routing(layer, batches) for layer in probe.ROUTED_LAYERS]
    with probe.written() as model:
        for slots in (probe.WAYS - 1, probe.WAYS + 2, probe.EXPERTS - 1, probe.EXPERTS):
            options = {"prompt_length": _PROMPT, "repeat": _REPEATS, "expert_slots": slots}
            run = engine.run("replay", model, ids, options).checked().run
            found = [
                (stage.expert_hits, stage.expert_misses, stage.expert_bytes_read)
                for pair in zip(run.prefills, run.decodes, strict=False)
                for stage in pair
            ]
            counts = (zip(layer, misses(layer, slots), strict=True) for layer in layers)
            by_batch, expected = zip(*counts, strict=True), []
            for stage in stages:
                requests = [request for _ in stage for request in next(by_batch)]
                # A cache that holds every expert reads them as the model loads.
                missed = sum(count for _, count in requests) if slots < probe.EXPERTS else 0
                hits = sum(len(experts) for experts, _ in requests) - missed
                expected.append((hits, missed, missed * probe.expert_bytes()))
            what = f"with {plural(slots, 'slot')} a layer, each stage's hits, misses and bytes read"
            yield Claim(what, found, expected)
