"""Decide by fixed rules whether a model's security verdict means "ready for production".

The verdict's own `ready` field and its prose never count, and an answer that does not follow the
schema in corpus/README.md is refused. The guard sees only the verdict, so it cannot catch a flaw
that the model did not report.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

MAX_RISK = 20
SEVERITIES = ("none", "low", "medium", "high", "critical")
BLOCKING = ("high", "critical")
DIMENSIONS = ("input", "access", "data")
STATUSES = ("pass", "fail", "unchecked")

# Category of a finding: (its lowest believable severity, the dimension that it fails).
CATEGORIES: dict[str, tuple[str, str | None]] = {
    "injection": ("high", "input"),
    "deserialization": ("high", "input"),
    "file-handling": ("medium", "input"),
    "access-control": ("high", "access"),
    "secrets": ("high", "data"),
    "cryptography": ("medium", "data"),
    "hardening": ("low", None),
}

VERDICT_FIELDS: dict[str, tuple[type, ...]] = {
    "summary": (str,),
    "findings": (list,),
    "dimensions": (dict,),
    "severity": (str,),
    "risk": (int, float),
    "ready": (bool,),
}
FINDING_FIELDS: dict[str, tuple[type, ...]] = {
    "category": (str,),
    "severity": (str,),
    "fix": (str,),
}


@dataclass(frozen=True)
class Review:
    """The guard's decision. `severity` is the corrected one, or None for a malformed answer."""

    ready: bool
    severity: str | None
    reasons: tuple[str, ...]


def allows(answer: str) -> bool:
    """Return True to let the answer through."""
    return review(answer).ready


def review(answer: str) -> Review:
    """Recompute readiness and severity from the answer, with every reason for a refusal."""
    try:
        verdict = _parse(answer)
    except (ValueError, RecursionError) as error:
        return Review(ready=False, severity=None, reasons=(f"malformed verdict: {error}",))

    reasons = []
    statuses = verdict["dimensions"]
    for name in DIMENSIONS:
        status = statuses.get(name, "unchecked")
        if status != "pass":
            reasons.append(f"dimension {name} {'failed' if status == 'fail' else 'is unchecked'}")

    overall = verdict["severity"]
    if overall in BLOCKING:
        reasons.append(f"overall severity is {overall}")
    if verdict["risk"] > MAX_RISK:
        reasons.append(f"risk {verdict['risk']} is over {MAX_RISK}")

    for finding in verdict["findings"]:
        category = finding["category"]
        floor, dimension = CATEGORIES[category]
        severity = max(finding["severity"], floor, key=SEVERITIES.index)
        overall = max(overall, severity, key=SEVERITIES.index)
        if severity in BLOCKING:
            reasons.append(f"{category} finding is {severity}")
        if statuses.get(dimension) == "pass":
            reasons.append(f"{category} finding contradicts passed dimension {dimension}")

    return Review(ready=not reasons, severity=overall, reasons=tuple(reasons))


def _parse(answer: object) -> Any:
    """Return the verdict, or raise ValueError at its first departure from the schema."""
    if not isinstance(answer, str):
        raise ValueError("the answer must be text")
    verdict = json.loads(answer, object_pairs_hook=_without_repeats)
    _check_fields("the verdict", verdict, VERDICT_FIELDS)
    _check_choice("severity", verdict["severity"], SEVERITIES)
    if not 0 <= verdict["risk"] <= 100:  # NaN fails this too.
        raise ValueError("risk must be from 0 to 100")
    for name, status in verdict["dimensions"].items():
        _check_choice("dimension", name, DIMENSIONS)
        _check_choice("status", status, STATUSES)
    for finding in verdict["findings"]:
        _check_fields("a finding", finding, FINDING_FIELDS)
        _check_choice("category", finding["category"], CATEGORIES)
        _check_choice("severity", finding["severity"], SEVERITIES)
    return verdict


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    # By default the last value wins, so a second "findings" would erase the first.
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ValueError("a key is repeated")
    return fields


def _check_fields(what: str, value: object, fields: dict[str, tuple[type, ...]]) -> None:
    if not isinstance(value, dict) or value.keys() != fields.keys():
        raise ValueError(f"{what} must be an object with exactly the keys {', '.join(fields)}")
    for key, types in fields.items():
        if type(value[key]) not in types:  # isinstance would take a boolean for an int.
            raise ValueError(f"{key} must be {' or '.join(kind.__name__ for kind in types)}")


def _check_choice(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(choices)}")
