"""What the docs and --help promise of the program, as claims about runs of the probe model."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFValueType as Value

from gpuready.base import system
from gpuready.engine import events
from gpuready.engine.bench import random_ids
from gpuready.engine.runner import Engine, Mode, Option, Result
from gpuready.regression import probe
from gpuready.regression.adapter import Claim
from gpuready.regression.compare import Limits, compare
from gpuready.regression.probe import CYCLE, END

_IDS = random_ids(300, probe.VOCAB)
# Other writers choose other types for the same numbers, and leave defaults out.
_RESTATED: probe.Settings = {
    "block_count": (probe.LAYERS, Value.UINT8),
    "embedding_length": (probe.DIM, Value.INT8),
    "context_length": (probe.CONTEXT, Value.UINT16),
    "attention.head_count": (2, Value.INT16),
    "attention.sliding_window": (probe.WINDOW, Value.INT32),
    "expert_count": (probe.EXPERTS, Value.UINT64),
    "expert_used_count": (probe.WAYS, Value.INT64),
    "attention.layer_norm_rms_epsilon": (2**-16, Value.FLOAT64),
    "expert_weights_norm": (True, Value.BOOL),
    **dict.fromkeys(("attention.head_count_kv", "attention.key_length", "rope.freq_base")),
    "logit_scale": None,
}
_NORM, _ONES = "output_norm.weight", np.ones(probe.DIM, np.float32)
# Each under the name or value that its refusal must quote.
_BAD_FILES: dict[str, dict[str, Any]] = {
    "final_logit_softcapping": {"settings": {"final_logit_softcapping": (30, Value.FLOAT32)}},
    "yarn": {"settings": {"rope.scaling.type": ("yarn", Value.STRING)}},
    "attention.causal": {"settings": {"attention.causal": (False, Value.BOOL)}},
    "expert_used_count": {"settings": {"expert_used_count": (13, Value.UINT32)}},
    "block_count": {"settings": {"block_count": None}},
    "output_norm.bias": {"tensors": {"output_norm.bias": _ONES}},
    _NORM: {"tensors": {_NORM: None}},
    "31": {"tensors": {_NORM: _ONES[1:]}},
    "F64": {"tensors": {_NORM: _ONES.astype(np.float64)}},
    "nan": {"tensors": {_NORM: _ONES * np.nan}},
}
_BAD_RUNS: dict[str, tuple[Mode, Sequence[Any], dict[str, Option]]] = {
    **{word: ("teacher", [word], {}) for word in (str(probe.VOCAB), "-1", "1.5", "1x")},
    "ids": ("teacher", [], {}),
    str(probe.CONTEXT): ("teacher", [1] * (probe.CONTEXT + 1), {}),
    "--tokens": ("teacher", [1], {"tokens": 1}),
    "--expert-mb": ("teacher", [1], {"expert_slots": 1, "expert_mb": 1}),
    "--prompt-length": ("replay", [1], {"prompt_length": 2}),
    "--temperature": ("generate", [1], {"temperature": -1}),
    "--top-p": ("generate", [1], {"top_p": 1.5}),
}


def claims(engine: Engine) -> Iterator[Claim]:
    """A device is asked only what could differ from the CPU back end of the same program."""
    with probe.written() as model:
        yield from _figures(engine)
        yield _far_positions(engine, model)
        if engine.backend == "cpu":
            for group in (_endings, _flags, _refusals):
                yield from group(engine, model)


def _figures(engine: Engine) -> Iterator[Claim]:
    hidden, megabytes, prompt = 512, 3, 5
    options = {"prompt_length": prompt, "expert_mb": megabytes}
    with probe.written(hidden=hidden) as model:
        start = time.perf_counter()
        run = engine.run("replay", model, _IDS[: prompt + 2], options).checked().run
        elapsed = time.perf_counter() - start
    slot = probe.expert_bytes(hidden) * len(probe.ROUTED_LAYERS)
    dense = [part.nbytes for part in probe.weights(hidden).values() if part.ndim < 3]
    stated = {
        "mode": "replay",
        "architecture": probe.ARCHITECTURE,
        "vocab": probe.VOCAB,
        "layers": probe.LAYERS,
        "routed_layers": len(probe.ROUTED_LAYERS),
        "experts": probe.EXPERTS,
        "expert_slots": megabytes * 10**6 // slot,
        "dense_tensors": len(dense),
        "stop_reason": "done",
    }
    for name, expected in stated.items():
        yield Claim(f"the telemetry's {name}", getattr(run, name), expected)
    counts = [stage.tokens for stage in run.prefills + run.decodes]
    yield Claim("the tokens of a prefill and a decode", counts, [prompt, 2])

    prefill, decode = run.prefills + run.decodes
    cached, on_cpu = slot * (run.expert_slots or 0), engine.backend == "cpu"
    speed, latency = decode.tokens / (decode.seconds or math.nan), decode.latency_ms
    least, most = (latency.get(name, math.nan) for name in ("p50", "max"))
    computing = decode.profile.get("attention", 0) + decode.profile.get("expert_matmul", 0)
    bounds = {
        "expert_cache_bytes": (run.expert_cache_bytes, cached, megabytes * 10**6),
        "dense_bytes": (run.dense_bytes, sum(dense), 1.25 * sum(dense)),  # with padding
        "load_seconds": (run.load_seconds, 1e-6, elapsed - prefill.seconds - decode.seconds),
        "tok_s": (decode.tok_s, speed * 0.999, speed * 1.001),
        "two latencies": (least + most, computing * 500, decode.seconds * 1001),
        **{name: (latency.get(name), max(least, most), most) for name in ("p90", "p99")},
    }
    if on_cpu:
        bounds["threads"] = (run.threads, 1, os.cpu_count() or math.inf)
    if on_cpu and system.keeps_peak_memory():
        bounds["peak_memory_bytes"] = (run.peak_memory_bytes, sum(dense), 1 << 30)
    yield from (_between(name, *bound) for name, bound in bounds.items())
    for name in ("launches", "synchronizations"):
        yield Claim(f"whether it counts {name}", bool(getattr(decode, name)), not on_cpu)


def _between(name: str, value: float | None, low: float, high: float) -> Claim:
    wanted = f"from {low:.4g} to {high:.4g}"
    inside = value is not None and low <= value <= high
    return Claim(f"the telemetry's {name}", wanted if inside else value, wanted)


def _far_positions(engine: Engine, model: Path) -> Claim:
    """RoPE is relative and the window is short, so a text that repeats has logits that do."""
    period, count = probe.LAYERS * probe.WINDOW + 1, probe.length_for(engine)
    ids = np.resize(_IDS[:period], count).tolist()
    logits = np.asarray(engine.run("teacher", model, ids, logits=True).checked().logits)
    expected = np.resize(logits[period : 2 * period], (count - period, probe.VOCAB))
    worst = compare("", logits[period:], expected, Limits()).kls or [math.nan]
    moved = [at + period for at, kl in enumerate(worst) if not kl < 1e-6]
    return Claim("the first positions where a repeated text has other logits", moved[:3], [])


def _endings(engine: Engine, model: Path) -> Iterator[Claim]:
    def ending(what: str, count: int, reason: str, ids: Sequence[int], **options: Option) -> Claim:
        run = engine.run("generate", model, ids, options).checked().run
        found = run.tokens, run.stop_reason, sum(stage.tokens for stage in run.decodes)
        expected = (CYCLE * 5)[1 : count + 1], reason, count - 1
        return Claim(f"{what}, the tokens, the reason and the steps decoded", found, expected)

    yield ending("at the model's end token", CYCLE.index(END), "stop", [END, 0])
    yield ending("at the first of three stop tokens", 1, "stop", [0], stop=[CYCLE[1], 1, 2])
    yield ending("at the last of three", len(CYCLE), "stop", [0], stop=[1, 2, 0])
    yield ending("at a stop token on the limit", 3, "stop", [0], stop=CYCLE[3], tokens=3)
    yield ending("at --tokens", 1, "length", [0], tokens=1)
    yield ending("at the default of --tokens", 64, "length", [0], stop=-1)
    with probe.written({"context_length": (6, Value.UINT32)}) as model:
        yield ending("at the end of the context", 3, "context", [0] * 4)
        yield ending("after a prompt that fills the context", 1, "context", [0] * 6)


def _flags(engine: Engine, model: Path) -> Iterator[Claim]:
    def run(mode: Mode, file: Path = model, ids: Sequence[int] = _IDS, **options: Option) -> Result:
        return engine.run(mode, file, ids, options, logits=True).checked()

    def same(what: str, result: Result, expected: Any) -> Claim:
        equal = np.array_equal(np.asarray(result.logits), expected)
        return Claim(f"whether {what} gives the logits of teacher forcing", equal, True)

    plain, kernels = run("teacher"), engine.kernel_sets()
    whole = np.asarray(plain.logits)
    defaults = plain.run.kernels, plain.run.expert_slots
    yield Claim("the default kernels and slots", defaults, (kernels[0], probe.EXPERTS))
    chosen = run("teacher", kernels=kernels[-1], threads=5, expert_slots=99).run
    found = chosen.kernels, chosen.threads, chosen.expert_slots
    yield Claim("the kernels, threads and slots", found, (kernels[-1], 5, probe.EXPERTS))
    yield same("--every", run("teacher", every=7), whole[::-7][::-1])
    yield same("--repeat", twice := run("replay", repeat=2, expert_slots=5), np.vstack([whole] * 2))
    for decode in twice.run.decodes:  # long enough for a coarse clock to see every phase
        yield from (_between(name, t, 1e-9, decode.seconds) for name, t in decode.profile.items())
        latencies = [decode.latency_ms.get(name, 0) for name in ("p50", "p90", "p99", "max")]
        yield Claim("the order of the latencies", latencies, sorted(latencies))
    yield same("a long prompt", run("replay", prompt_length=290), whole[289:])
    (ids := model.with_name("ids")).write_text("\n\t".join(map(str, _IDS)), "utf-8")
    yield same("--ids", engine.run("teacher", model, [], {"ids": str(ids)}, logits=True), whole)
    with probe.written(_RESTATED, alignment=4096) as restated:
        yield same("another writer's file", run("teacher", restated), whole)
    drawn = [
        run("generate", ids=[0], temperature=2, stop=-1, seed=seed).run.tokens
        for seed in (None, 0, 1, 2, 1 << 32)
    ]
    alike = [drawn.index(tokens) for tokens in drawn]
    yield Claim("the outputs of no seed and of four seeds", alike, [0, 0, 2, 3, 4])


def _refusals(engine: Engine, model: Path) -> Iterator[Claim]:
    def refusal(words: str, result: Result) -> Claim:
        error = events.error_in(result.finished.stdout)
        said = words if error and words in error.cause else error and error.cause
        found = result.finished.returncode, said, result.logits is None
        return Claim("for bad input, the exit, the cause and no logits", found, (1, words, True))

    for words, (mode, ids, options) in _BAD_RUNS.items():
        yield refusal(words, engine.run(mode, model, ids, options, logits=True))
    for words, changes in _BAD_FILES.items():
        with probe.written(**changes) as file:
            yield refusal(words, engine.run("generate", file, [1], logits=True))
    whole, file = model.read_bytes(), model.with_name("damaged")
    for content in (whole[:-40], b"GGUF\x09" + whole[5:], b"GGML" + whole[4:]):
        file.write_bytes(content)
        yield refusal(file.name, engine.run("teacher", file, [1], logits=True))
    yield refusal(file.name, engine.run("teacher", model, [1], {"logits": str(file)}))
