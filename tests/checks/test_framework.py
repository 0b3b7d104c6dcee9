import re
from pathlib import Path

import pytest

from gpuready.base.errors import UserError
from gpuready.checks import preflight
from gpuready.checks.config_checks import CONFIG_CHECKS
from gpuready.checks.framework import check, run_checks
from gpuready.findings import explain, failed, not_applicable, passed, skipped
from gpuready.findings.codes import CODES

REPOSITORY = Path(__file__).parents[2]


def statuses(first, **relation):
    checks = [
        check("a.first")(first),
        check("a.second", **relation)(lambda _: passed("")),
        check("a.third", needs=["a.second"])(lambda _: passed("")),
    ]
    return [finding.status for finding in run_checks(checks, None)]


@pytest.mark.parametrize(
    ("first", "when_needed", "when_after"),
    [
        (lambda _: failed("a.bad", "", None), "fail skip skip", "fail skip skip"),
        (lambda _: 1 / 0, "error skip skip", "error skip skip"),
        (lambda _: [], "error skip skip", "error skip skip"),
        (lambda _: skipped("unknown"), "skip skip skip", "skip pass pass"),
        (lambda _: not_applicable("no need"), "skip pass pass", "skip pass pass"),
    ],
)
def test_what_follows_from_a_check(first, when_needed, when_after):
    assert statuses(first, needs=["a.first"]) == when_needed.split()
    assert statuses(first, after=["a.first"]) == when_after.split()


def test_an_unknown_prerequisite_is_not_taken_as_passed():
    with pytest.raises(UserError, match=r"a\.frist"):
        statuses(lambda _: passed(""), needs=["a.frist"])


@pytest.mark.parametrize("result", ["fine", True, None, {"status": "pass"}, [passed(""), "fine"]])
def test_a_result_that_is_no_finding_is_an_error(result):
    finding = run_checks([check("a.first")(lambda _: result)], None)[-1]
    assert (finding.status, "gpuready.passed" in finding.fix) == ("error", True)


def test_a_skip_names_what_blocked_it():
    first = check("a.first")(lambda _: failed("a.bad", "", None))
    second = check("a.second", needs=["a.first"])(lambda _: passed(""))
    assert run_checks([first, second], None)[1].blocked_by == "a.bad"


def test_every_check_has_a_title():
    every = (*preflight.MACHINE_CHECKS, *CONFIG_CHECKS)
    assert [item.id for item in every if not item.title] == []


def codes_in(folder):
    text = "".join(path.read_text() for path in folder.rglob("*.py") if path.name != "codes.py")
    return {
        code for code in CODES if f'"{code}"' in text or f'"{code.removeprefix("config.")}"' in text
    }, text


def test_every_code_is_raised_explained_and_tested():
    raised, source = codes_in(REPOSITORY / "tooling")
    assert raised == set(CODES)
    assert raised - codes_in(REPOSITORY / "tests")[0] == set()
    assert set(re.findall(r'(?:failed|warned)\(\s*"([\w.-]+)"', source)) <= set(CODES)


def test_the_docs_page_is_current():
    assert (REPOSITORY / "docs/codes.md").read_text() == explain.page()


def test_explain(gpuready):
    assert "Fabric Manager" in gpuready("explain", "driver.fabric").out
    assert len(gpuready("explain", "python", "--json").json["codes"]) == 2
    assert "did you mean torch.arch?" in gpuready("explain", "torch.arc").err
