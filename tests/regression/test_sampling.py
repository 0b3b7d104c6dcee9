"""The judge of samples, on samplers that NumPy plays."""

import numpy as np
import pytest

from gpuready.engine.record import Run
from gpuready.engine.runner import Result
from gpuready.regression import lru, sampling
from gpuready.regression.sampling import Sample


def drawn(seed, temperature, top_p=1, *, count=5000, top_k=60):
    """By Gumbel's trick, which shares nothing with the engine's way of drawing."""
    random = np.random.RandomState(seed)
    logits = 1.5 * random.standard_normal((count, 60))
    order = (-logits).argsort(axis=1)
    ranked = np.take_along_axis(logits, order, axis=1) / temperature
    odds = np.exp(ranked) / np.exp(ranked).sum(axis=1, keepdims=True)
    ranked[odds.cumsum(axis=1) - odds >= top_p] = -np.inf
    ranks = (ranked + random.gumbel(size=ranked.shape))[:, :top_k].argmax(axis=1)
    return Result(None, Run(engine="NumPy", tokens=tuple(order[range(count), ranks])), logits)


def test_false_alarms_stay_under_the_stated_rate(monkeypatch):
    monkeypatch.setattr(sampling, "FALSE_ALARM", 0.1)  # high enough to be counted
    samples = (Sample(drawn(seed, 0.8, 0.9, count=300), 0.8, 0.9) for seed in range(1, 101))
    assert sum(bool(sampling.fault([sample])) for sample in samples) <= 10


@pytest.mark.parametrize("setting", [(0.05, 1), (1, 1), (0.7, 0.9), (2, 0.3)])
def test_a_right_sampler_passes_whatever_its_generator(setting):
    assert sampling.fault([Sample(drawn(1, *setting), *setting)]) is None


@pytest.mark.parametrize(
    ("used", "words"),
    [
        ({"temperature": 1.2, "top_p": 0.9}, "draws lie where"),
        ({"temperature": 1.5, "top_p": 0.88}, "draws lie where"),
        ({"temperature": 1.5, "top_p": 0.9, "top_k": 30}, "draws lie where"),
        ({"temperature": 1.5, "top_p": 0.91}, "cannot be drawn"),
    ],
)
def test_other_settings_than_those_asked_for_fail(used, words):
    assert words in sampling.fault([Sample(drawn(1, **used), 1.5, 0.9)])


@pytest.mark.parametrize(
    ("tokens", "logits", "words"),
    [
        ((), None, "0 tokens"),
        ((1, 1), [[0, 1]], "a row of finite logits"),
        ((1,), [[0, np.nan]], "a row of finite logits"),
        ((2,), [[0, 1]], "outside the vocabulary"),
        ((1, 0), [[0, 1], [0, 1]], "token 0 at position 1"),
    ],
)
def test_greedy_output_that_is_missing_or_wrong_fails(tokens, logits, words):
    assert words in sampling.fault([Sample(Result(None, Run(engine="", tokens=tokens), logits))])


def test_the_lru_list_keeps_what_was_used_last():
    requests = [[1], [2], [1], [3], [1], [2], [0, 1], [1, 4, 5], [4, 5]]
    assert list(lru.misses(requests, 2)) == [1, 1, 0, 1, 0, 1, 1, 2, 0]
