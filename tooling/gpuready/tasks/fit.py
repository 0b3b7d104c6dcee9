"""The task that finds the cheapest card for a model."""

from __future__ import annotations

import re

from gpuready.base.errors import EXIT_BLOCKED, UserError
from gpuready.project import Project
from gpuready.report.output import show_result
from gpuready.tasks.common import choice, task, whole_number

_METHODS = ("qlora", "lora", "full")
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_MOST = {"length": 2**24, "batch": 2**16}


@task(
    positional=["model"],
    model="A name on the Hub, or a folder that has a config.json.",
    config="A recipe, for the interpreter that it names.",
    python="An interpreter with torch, transformers and peft (default: chosen for you).",
    method="How to tune it (default: each of them).",
    length="The most tokens in a row (default: 2048, or the longest row of --data).",
    batch="The rows of an optimizer step, over all the GPUs (default: 16).",
    tokens="How many to train on, such as 50M (default: 10M, or one epoch of --data).",
    data="A file, a folder or a Hub dataset, whose rows are measured.",
    prices="A price list in the form of SkyPilot's catalog (default: that one), or none.",
    verbose="Show every card, and not only the cheapest few for each method.",
)
def fit(
    model: str,
    method: str | None = None,
    length: str | None = None,
    batch: str = "16",
    tokens: str | None = None,
    data: str | None = None,
    prices: str | None = None,
    python: str | None = None,
    config: str | None = None,
    json: bool = False,
    verbose: bool = False,
) -> int:
    """Which cards can tune this model, in how long and for how much?

    Exits 1 if no machine of up to 8 cards can.
    """
    from gpuready.machine.target import choose_target
    from gpuready.workflow.fit import Question, answer

    question = Question(
        model=model,
        methods=(choice("method", method, _METHODS),) if method is not None else _METHODS,
        length=None if length is None else _limited("length", length, 2),
        batch=_limited("batch", batch, 1),
        tokens=None if tokens is None else _tokens(tokens),
        data=data,
    )
    found = answer(question, prices, choose_target(Project.find(config), python))
    show_result(found.describe(verbose), found.to_json(), json=json)
    return 0 if found.choices else EXIT_BLOCKED


def _limited(flag: str, value: str, least: int) -> int:
    if (number := whole_number(flag, str(value), least)) > _MOST[flag]:
        raise UserError(f"--{flag} cannot be {number:,}", f"use at most {_MOST[flag]}")
    return number


def _tokens(text: str) -> int:
    match = re.fullmatch(
        r"(\d{1,15}(?:\.\d+)?(?:e\d\d?)?)([kmb]?)", re.sub("[,_]", "", text.lower())
    )
    if not match or not 1 <= (count := float(match[1]) * _MULTIPLES[match[2]]) <= 1e15:
        raise UserError(f"--tokens cannot be {text!r:.80}", "give a number, such as 500000 or 50M")
    return round(count)


TASKS = (fit,)
