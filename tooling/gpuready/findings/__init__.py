"""What checks find: findings and reports, the table of codes, and signatures of known errors."""

from gpuready.findings.finding import (
    Finding,
    Place,
    Report,
    failed,
    left_out,
    not_applicable,
    passed,
    skipped,
    skipped_for,
    warned,
)

__all__ = [
    "Finding",
    "Place",
    "Report",
    "failed",
    "left_out",
    "not_applicable",
    "passed",
    "skipped",
    "skipped_for",
    "warned",
]
