import numpy as np
import pytest

from gpuready.regression.checks import first_fault
from gpuready.regression.compare import Limits, compare, limits_for

LOGITS = np.random.default_rng(0).normal(size=(40, 50)).astype(np.float32)
LOOSE = Limits(1e9, 1e9)


def changed(rows, value):
    logits = LOGITS.copy()
    logits[rows, 0] = value
    return logits


def test_the_measures_on_a_case_worked_by_hand():
    expected, found = np.log([[0.5, 0.5]]), np.log([[0.25, 0.75]])
    comparison = compare("x", found, expected, LOOSE)
    assert comparison.kl == pytest.approx(0.5 * np.log(2) + 0.5 * np.log(2 / 3))
    assert comparison.squared_error == pytest.approx((1 + np.log2(1.5) ** 2) / 2)
    assert (comparison.differing, comparison.agreement) == ([0], 0)


@pytest.mark.parametrize(
    ("found", "expected", "words"),
    [
        (None, LOGITS, "no logits"),
        (LOGITS[:0], LOGITS[:0], "no logits"),
        (LOGITS[:-1], LOGITS, "shape"),
        (changed(7, np.nan), LOGITS, "NaN or infinity at 1 positions, from 7"),
        (changed(7, -np.inf), LOGITS, "NaN or infinity"),
        (LOGITS, changed(7, np.nan), "reference logits hold NaN"),
        (LOGITS * 0, LOGITS * 0, "all zero"),
    ],
)
def test_what_cannot_be_compared_fails_under_any_limits(found, expected, words):
    assert words in compare("x", found, expected, Limits(1e9, 1e9, excused=0.5)).fault


def test_no_comparisons_are_a_fault():
    assert first_fault([]) == "nothing was compared"


def test_each_limit_binds_alone():
    assert compare("x", LOGITS, LOGITS, Limits(agreement=1)).fault is None
    assert "squared error" in compare("x", LOGITS + 1, LOGITS, Limits(1e-3, 1e-3)).fault
    assert "worst at position 3" in compare("x", changed(3, 9), LOGITS, Limits(1, 1e-3)).fault
    fault = compare("x", changed(slice(5, 18), 9), LOGITS, Limits(1e9, 1e9, 0.7)).fault
    assert "68% of 40 top tokens agree, differing at position 5, 6, 7" in fault


def test_only_a_routed_model_is_excused_a_few_positions():
    routed, dense = (limits_for("q8_0", tiny=False, routed=routed) for routed in (True, False))
    assert compare("x", changed([3, 30], 20), LOGITS, routed).fault is None
    assert compare("x", changed([3, 30], 20), LOGITS, dense).fault
    assert compare("x", changed([3, 20, 30], 20), LOGITS, routed).fault
