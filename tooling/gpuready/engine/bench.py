"""Timing the engine as llama-bench times llama.cpp, so that the figures can be compared."""

from __future__ import annotations

import random
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from gpuready.engine.record import Run, Stage
from gpuready.engine.runner import Engine, Option

PREFILL_TOKENS, DECODE_TOKENS = 128, 64


def random_ids(count: int, vocab: int) -> list[int]:
    generator = random.Random(0)
    return [int(generator.random() * vocab) for _ in range(count)]


def bench(engine: Engine, model: Path, options: Mapping[str, Option], repeat: int = 5) -> Run:
    """A run with the median prefill and decode, each after a warm-up and from an empty context."""

    def replay(ids: list[int], prompt_length: int, times: int) -> Run:
        flags = {**options, "prompt_length": prompt_length, "repeat": times}
        return engine.run("replay", model, ids, flags).checked().run

    ids = random_ids(PREFILL_TOKENS, replay([0], 0, 1).vocab or 1)
    prefill = replay(ids, PREFILL_TOKENS, repeat + 1)
    decode = replay(ids[:DECODE_TOKENS], 0, repeat + 1)
    return replace(decode, prefills=_median(prefill.prefills), decodes=_median(decode.decodes))


def _median(stages: tuple[Stage, ...]) -> tuple[Stage]:
    warm = sorted(stages[1:], key=lambda stage: stage.tok_s)
    return (warm[len(warm) // 2],)
