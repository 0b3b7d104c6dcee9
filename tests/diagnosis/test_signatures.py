"""Each signature against the messages in messages.txt."""

import re
from pathlib import Path

import pytest

from gpuready.findings.codes import CODES
from gpuready.findings.logs import cause_in
from gpuready.findings.logs.marks import Mark
from gpuready.findings.signatures import SIGNATURES, match, recognise
from gpuready.findings.signatures.frames import Frame
from gpuready.findings.xid import XIDS


def read_examples():
    code = None
    for line in Path(__file__).with_name("messages.txt").read_text("utf-8").splitlines():
        if line.startswith("[") and line.endswith("]"):
            code = line[1:-1]
        elif line.startswith("@ "):
            _, file, message = line.split(" ", 2)
            yield code, file, message
        elif line and not line.startswith("#"):
            yield code, "", line


EXAMPLES = list(read_examples())


def test_each_message_gets_its_code():
    wrong = []
    for code, frame, message in EXAMPLES:
        traceback = (
            f'Traceback (most recent call last):\n  File "{frame}", line 1, in f\n' if frame else ""
        )
        found = cause_in(traceback + message)
        wrong += [(message, found and found.code)] * (not found or found.code != code)
    assert wrong == []


def test_each_signature_has_a_message_a_code_and_a_remedy_that_can_be_filled_in():
    seen = {match(text, [Frame(file, 1, "f")] if file else []) for _, file, text in EXAMPLES}
    seen |= {match(f"Xid {number}") for number in XIDS}
    shown = {(signature.patterns, signature.within) for signature in seen if signature}
    assert [s.meaning for s in SIGNATURES if (s.patterns, s.within) not in shown] == []
    assert {signature.code for signature in SIGNATURES} <= set(CODES)
    assert not any(re.search(r"\{\w+\}|\bNAME\b", s.fix() or "") for s in SIGNATURES)


def test_no_pattern_skips_over_any_number_of_words():
    patterns = [pattern for signature in SIGNATURES for pattern in signature.patterns]
    patterns += [mark.value for mark in Mark]
    assert [p for p in patterns if re.search(r"(?:(?<!\\)\.|\[\^[^]]*\])[*+{]", p)] == []


@pytest.mark.parametrize(
    "text", ["RuntimeError: CUDA error: unknown error", "Python exited with code 1"]
)
def test_a_worker_is_not_given_a_cause_that_says_nothing(text):
    assert recognise(text) is None
