"""A random model earns no reward, so each function is tried on the dataset's own answers."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import linecache
import re
from collections.abc import Iterator
from typing import Any

from gpuready.workers.messages.observer import Line

_ROWS = 4
_JUNK = ("", "zzz", "I do not know. " * 40)
_FORMS = (
    "{}", "The answer is {}", "Answer: {}", "Final answer: {}", "#### {}", "\\boxed{{{}}}",
    "$\\boxed{{{}}}$", '{{"answer": "{}"}}', "```\n{}\n```", "```python\n{}\n```",
)  # fmt: skip
_NOT_COLUMNS = ("prompts", "completions", "completion_ids", "trainer_state")


def constant_rewards(trainer: Any) -> list[tuple[str, Line]]:
    """Those that give every answer the same score.

    One that only judges a format may want another than we try, so it counts only if all do.
    """
    rows = list(itertools.islice(trainer.train_dataset, _ROWS))
    functions = [f for f in trainer.reward_funcs if inspect.isfunction(f)]
    constant = [function for function in functions if _is_constant(function, rows, trainer)]
    if len(constant) < len(trainer.reward_funcs):
        constant = [f for f in constant if inspect.signature(f).parameters.keys() & rows[0].keys()]
    return [(f.__name__, (f.__code__.co_filename, f.__code__.co_firstlineno)) for f in constant]


def _is_constant(function: Any, rows: list[dict[str, Any]], trainer: Any) -> bool:
    source = "".join(linecache.getlines(function.__code__.co_filename))
    for row in rows:
        texts, scores = [*_JUNK, *_answers(row, source)], None
        is_chat = isinstance(row["prompt"], list)
        columns = {key: [value] * len(texts) for key, value in row.items() if key != "prompt"}
        with contextlib.suppress(Exception):  # then nothing is known against it
            scores = function(
                prompts=[row["prompt"]] * len(texts),
                completions=[
                    [{"role": "assistant", "content": t}] if is_chat else t for t in texts
                ],
                completion_ids=[[0] * (len(text) // 4 + 1) for text in texts],
                trainer_state=trainer.state,
                **{key: value for key, value in columns.items() if key not in _NOT_COLUMNS},
            )
            scores = {None if score is None else float(score) for score in scores}
        if not isinstance(scores, set) or len(scores) > 1:
            return False
    return True


def _answers(row: dict[str, Any], source: str) -> Iterator[str]:
    """Each column in the usual forms, and within the tags that the prompt or the code names."""
    tags = [*dict.fromkeys(re.findall(r"</(\w+)>", f"{row['prompt']} {source}"))][:4]
    for value in (str(value) for key, value in row.items() if key != "prompt"):
        for answer in dict.fromkeys((value, value.rpartition("####")[2].strip())):
            yield from (form.format(answer) for form in _FORMS)
            for count, gap in itertools.product((1, 2), ("", "\n")):
                for chosen in itertools.permutations(tags, count):
                    yield "".join(f"<{tag}>{gap}{answer}{gap}</{tag}>{gap}" for tag in chosen)
