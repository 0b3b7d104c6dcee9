"""Another trainer's rows, judged by its rules, where that trainer is not installed."""

import pytest

from standins.row_cases import CASES

EVERY_CASE = [(trainer, name) for trainer, cases in CASES.items() for name in cases]
DATA = "config.data,model.template,data"


@pytest.mark.parametrize(("trainer", "name"), EVERY_CASE)
def test_each_fault_is_found_and_nothing_else(config, trainer, name):
    case, run = CASES[trainer][name], config(trainer)
    case.write(run)
    result = run.preflight(DATA, *["--method", case.method] * (trainer == "trl"))
    assert result.raised == case.raised, result.json["summary"]
    if case.line:
        places = result.check(*case.raised)["where"]
        assert case.line in [place["line"] for place in places if ".jsonl" in place["file"]]
