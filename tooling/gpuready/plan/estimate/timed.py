"""The pace of this machine, from a sample of a batch that takes it only seconds."""

from __future__ import annotations

import math
from typing import NamedTuple

from gpuready.base.console import plural
from gpuready.catalog.speeds import sound_card
from gpuready.model.files import ModelFiles
from gpuready.plan.estimate.pace import Pace
from gpuready.plan.estimate.work import Work
from gpuready.plan.jobs import tuned_job
from gpuready.plan.precision import loaded_dtype
from gpuready.workers.messages.timing import Timing, TimingRequest


class _Limits(NamedTuple):
    """Of a sample."""

    parameters: float
    flops: float


_LIMITS = {"cpu": _Limits(2**25, 5e10), "cuda": _Limits(2**30, 2e13)}
_MOST_LAYERS = 4
_LEAST_TOKENS = 128  # with fewer, reading the weights takes longer than multiplying by them
_MOST_LOGITS = 2**27
_SPREAD = (0.7, 1.5)
_TRAINER_SECONDS = 0.002  # for a batch: collating, callbacks and logging


def timing_request(work: Work, model: ModelFiles) -> TimingRequest:
    size, batch, limits = work.size, work.batch, _LIMITS[work.plan.hardware.local_device]
    layers = max(int(limits.parameters / size.parameters * size.layers), 1)
    layers = min(layers, _MOST_LAYERS, size.layers)
    each_token = work.layer_flops(batch.length) * layers / size.layers
    tokens = min(max(limits.flops / each_token, _LEAST_TOKENS), batch.tokens)
    rows = math.ceil(tokens / batch.length - 1e-6)
    vocabulary = min(size.vocabulary, int(limits.parameters / size.width))
    each_token = work.head_flops * vocabulary / size.vocabulary
    head_tokens = min(batch.head_tokens, limits.flops / each_token, _MOST_LOGITS / vocabulary)
    plan, job = work.plan, tuned_job(work.plan, model)
    is_upcast = plan.lora is None and plan.trains_in_float32 and not plan.sharding
    if job["attention"] != "eager":  # a kernel from the Hub cannot be had offline
        job["attention"] = None
    if lora := job["lora"]:
        lora["token_ids"] = []  # they would bring the whole vocabulary back
    return {
        "model": job,
        "weights": "float32" if is_upcast else loaded_dtype(plan, model.config),
        "layers": layers,
        "rows": rows,
        "length": math.ceil(tokens / rows),
        "head_tokens": math.ceil(head_tokens),
        "vocabulary": vocabulary,
        "forward_passes": work.forward_passes,
    }


def timed_pace(work: Work, sample: TimingRequest, timing: Timing) -> Pace:
    """Each part's time grows as its arithmetic does."""
    plan, size, batch = work.plan, work.size, work.batch
    deeper = size.layers / sample["layers"]
    timed = sample["rows"] * sample["length"] * work.layer_flops(sample["length"])
    layers = timing["layers"] * deeper * batch.tokens * work.layer_flops(batch.context) / timed
    logits = batch.head_tokens * size.vocabulary
    head = timing["head"] * logits / (sample["head_tokens"] * sample["vocabulary"])
    with_head = 1 if plan.lora else 1 + size.head / size.parameters
    shards = plan.hardware.world_size if plan.sharding else 1
    where = f"the {plan.gpus[0].name}" if plan.gpus else "this CPU"
    return Pace(
        batch_seconds=layers + head + _TRAINER_SECONDS,
        update_seconds=timing["optimizer"] * deeper * with_head / shards,
        spread=_SPREAD,
        basis="timed layers",
        source=f"{plural(sample['layers'], 'layer')} of {size.layers} timed on {where}",
        card=sound_card(plan.gpus[0]) if plan.gpus else None,
    )
