"""The lines that give a log its shape, whatever went wrong. The patterns are RE2's."""

from __future__ import annotations

import functools
from enum import Enum

from gpuready.findings.signatures import Patterns

LOSS = r"""loss(?:_step)?['"]? *[:= ] *['"]?(?:(?:tensor|np\.float\d\d)\()?"""
EVAL_LOSS = r"\b(?:eval|val|valid|validation)[_/ -](?:[\w-]{1,30}[_/])?" + LOSS


class Mark(Enum):
    LOSS = LOSS + r"-?(?:[1-9]|0\.0*[1-9])"
    ODD_LOSS = LOSS + r"-?(?:nan|inf\b|0(?:\.0*)?(?:[^\d.]|$))"
    EVAL_LOSS = EVAL_LOSS + r"-?(?:nan|\d)"
    FINISHED = (
        r"train_runtime|\* train metrics \*|exits successfully"
        r"|(?:train(?:ing)?|tuning|run|job) (?:is |has |was )?(?:complete|finish|done\b)"
        r"|(?:finished|completed|done) (?:train|fine)|`Trainer.fit` stopped|exited with code 0"
    )
    SAVED = (
        r"\b(?:saved|wrote|written)\b|^(?:all )?(?:done|finished|complete)|successfully"
        r"|exit (?:code|status):? 0"
    )
    TRACEBACK = r"Traceback \(most recent call last\)"
    CHAINED = "During handling of the above exception|direct cause of the following|^Original Tr"
    # What comes before a traceback that Python prints, and then goes on.
    SURVIVED = (
        "Exception ignored|--- Logging error|Exception in thread|Error in atexit"
        "|Process ForkPoolWorker"
    )
    ADVISORY = (
        r"(?-i:Warning\b|WARNING|\bINFO\b|\bDEBUG\b|^\[?[WI]\d{3,4} )|\bretry(?:ing)?\b|^wandb:"
    )
    ERROR = r"(?-i:\w(?:Error|Exception)(?::|$))|\b(?:error|fatal|critical)[:\]]|command not found"
    VERDICT = r"^gpuready (?:watch|train): \[[a-z]+\.[a-z-]+\] "  # a code that we logged
    START = r"^gpuready (?:watch|train) on \S*:"  # our logs are appended to
    HOOK = r"^gpuready watch: running --on-exit"
    HOST = r"^ *host +: \S|:\d+:\d+ \[\d+\] (?:\S+ )?NCCL "


_MARKS = list(Mark)


@functools.cache
def _patterns() -> Patterns:
    return Patterns(mark.value for mark in _MARKS)


def marks_in(text: str) -> set[Mark]:
    return {_MARKS[number] for number in _patterns().found_in(text)}
