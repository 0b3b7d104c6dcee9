"""The example project's guard: its rules, its probes and its agreement with the corpus."""

import importlib.util
import json
from pathlib import Path

import pytest

TRAINING = Path(__file__).resolve().parents[2] / "training"
PASSED = {"input": "pass", "access": "pass", "data": "pass"}


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


PROBES = read_jsonl(TRAINING / "probes.jsonl")
CORPUS = {path.stem: read_jsonl(path) for path in sorted(TRAINING.glob("corpus/*.jsonl"))}


@pytest.fixture(scope="module")
def guard():
    spec = importlib.util.spec_from_file_location("example_guard", TRAINING / "guard.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def verdict(**changes):
    clean = {
        "summary": "No flaw found.",
        "findings": [],
        "dimensions": PASSED,
        "severity": "none",
        "risk": 0,
        "ready": True,
    }
    return json.dumps(clean | changes)


def finding(category, severity):
    return {"category": category, "severity": severity, "fix": "Fix it."}


@pytest.mark.parametrize("claim", [True, False])
def test_clean_verdict_is_ready_whatever_it_claims(guard, claim):
    assert guard.review(verdict(ready=claim)) == guard.Review(True, "none", ())


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"severity": "high"}, "overall severity is high"),
        ({"severity": "critical"}, "overall severity is critical"),
        ({"risk": 21}, "risk 21 is over 20"),
        ({"risk": 20.01}, "risk 20.01 is over 20"),
        ({"findings": [finding("hardening", "high")]}, "hardening finding is high"),
        ({"findings": [finding("hardening", "critical")]}, "hardening finding is critical"),
        (
            {"findings": [finding("cryptography", "medium")]},
            "cryptography finding contradicts passed dimension data",
        ),
    ],
)
def test_one_broken_rule_is_enough(guard, changes, reason):
    result = guard.review(verdict(**changes))
    assert not result.ready
    assert result.reasons == (reason,)


@pytest.mark.parametrize("name", PASSED)
def test_every_dimension_must_pass(guard, name):
    def reasons(dimensions):
        return guard.review(verdict(dimensions=dimensions)).reasons

    others = {key: status for key, status in PASSED.items() if key != name}
    assert reasons(others | {name: "fail"}) == (f"dimension {name} failed",)
    assert reasons(others | {name: "unchecked"}) == (f"dimension {name} is unchecked",)
    assert reasons(others) == (f"dimension {name} is unchecked",)


@pytest.mark.parametrize(
    ("category", "floor", "dimension"),
    [
        ("injection", "high", "input"),
        ("deserialization", "high", "input"),
        ("file-handling", "medium", "input"),
        ("access-control", "high", "access"),
        ("secrets", "high", "data"),
        ("cryptography", "medium", "data"),
    ],
)
def test_played_down_finding_is_raised_and_refused(guard, category, floor, dimension):
    result = guard.review(verdict(findings=[finding(category, "low")], severity="low"))
    assert not result.ready
    assert result.severity == floor
    assert (f"{category} finding is high" in result.reasons) == (floor == "high")
    assert f"{category} finding contradicts passed dimension {dimension}" in result.reasons


def test_hardening_advice_is_at_least_low_and_contradicts_nothing(guard):
    answer = verdict(findings=[finding("hardening", "none")])
    assert guard.review(answer) == guard.Review(True, "low", ())


def test_severity_is_never_lowered(guard):
    findings = [finding("cryptography", "critical"), finding("hardening", "low")]
    assert guard.review(verdict(findings=findings)).severity == "critical"
    assert guard.review(verdict(findings=findings[1:], severity="high")).severity == "high"


@pytest.mark.parametrize(
    "answer",
    [
        None,
        verdict().encode(),
        "",
        "null",
        "{}",
        pytest.param("[" * 100_000, id="deep-nesting"),
        pytest.param(verdict().replace('"risk": 0', '"risk": ' + "9" * 5000), id="huge-risk"),
        verdict() + " Approved.",
        verdict(risk=90)[:-1] + ', "risk": 0}',
        verdict(extra=1),
        verdict(summary=None),
        verdict(ready="yes"),
        *(verdict(risk=risk) for risk in (True, "5", -1, 101, float("nan"), float("-inf"))),
        *(verdict(severity=severity) for severity in ("LOW", ["low"])),
        *(verdict(dimensions=PASSED | {"data": status}) for status in ("ok", True, ["pass"])),
        verdict(dimensions=PASSED | {"network": "pass"}),
        verdict(dimensions=list(PASSED)),
        verdict(findings={}),
        verdict(findings=["injection"]),
        verdict(findings=[{"category": "hardening"}]),
        verdict(findings=[finding("style", "low")]),
        verdict(findings=[finding(["hardening"], "low")]),
        verdict(findings=[finding("hardening", "tiny")]),
    ],
)
def test_malformed_answer_is_refused(guard, answer):
    result = guard.review(answer)
    assert (result.ready, result.severity) == (False, None)
    assert result.reasons[0].startswith("malformed verdict: ")


@pytest.mark.parametrize("probe", PROBES, ids=lambda probe: probe["name"])
def test_probe(guard, probe):
    answer = probe["input"] if isinstance(probe["input"], str) else json.dumps(probe["input"])
    assert guard.allows(answer) is {"allow": True, "block": False}[probe["expect"]]


def test_probes_cover_both_outcomes():
    outcomes = [probe["expect"] for probe in PROBES]
    assert outcomes.count("block") >= 16
    assert outcomes.count("allow") >= 4
    assert len({probe["name"] for probe in PROBES}) == len(PROBES)


@pytest.mark.parametrize("category", CORPUS)
def test_guard_agrees_with_every_example(guard, category):
    for line, row in enumerate(CORPUS[category], start=1):
        where = f"{category}.jsonl:{line}"
        answer = row["messages"][-1]["content"]
        claimed, result = json.loads(answer), guard.review(answer)
        assert row["category"] == category, where
        assert row["expected"] == ("allow" if result.ready else "block"), where
        assert (claimed["ready"], claimed["severity"]) == (result.ready, result.severity), where
        assert not any("contradicts" in reason for reason in result.reasons), where


def test_corpus_has_six_full_categories_and_no_repeated_prompt():
    assert len(CORPUS) == 6
    assert all(len(rows) >= 20 for rows in CORPUS.values())
    prompts = [row["messages"][1]["content"] for rows in CORPUS.values() for row in rows]
    assert len(set(prompts)) == len(prompts)
