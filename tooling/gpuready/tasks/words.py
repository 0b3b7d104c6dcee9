"""Any number of plain words after a task's name.

Invoke takes only a fixed number, and joins what follows `--` into one string. So we look at the
command line first, and declare a positional argument for each word that it has.
"""

from __future__ import annotations

import shlex
import sys
from collections.abc import Sequence
from typing import Any

from invoke.parser.argument import Argument

from gpuready.base.errors import UserError
from gpuready.base.redaction import redact

PREFIX = "word_"
command_line: Sequence[str] | None = None  # where it is not `sys.argv`


def _split() -> tuple[Sequence[str], Sequence[str]]:
    words = (command_line or sys.argv)[1:]
    end = words.index("--") if "--" in words else len(words)
    return words[:end], words[end + 1 :]


def _count_after(task: str, flags: Sequence[Argument]) -> int | None:
    """The words after its name that are no flags of its own. None if it is not named."""
    own, _ = _split()
    # A tasks.py may have put ours in a collection of their own.
    names = [word if task in own else word.rpartition(".")[2].replace("_", "-") for word in own]
    if task not in names:
        return None
    words = iter(own[names.index(task) + 1 :])
    takes_value = {f"--{flag.names[0].replace('_', '-')}": flag.takes_value for flag in flags}
    count = 0
    for word in words:
        if takes_value.get(word):
            next(words, None)
        elif word.partition("=")[0] not in takes_value:
            count += 1 + (word.startswith("-") and "=" in word)  # which Invoke splits there
    return count


def arguments_for(task: str, flags: Sequence[Argument]) -> list[Argument]:
    count = _count_after(task, flags) or 0
    return [Argument(f"{PREFIX}{number}", positional=True) for number in range(count)]


def take(flags: dict[str, Any]) -> list[str]:
    """Those that Invoke parsed, taken out of a task's keywords."""
    names = sorted((name for name in flags if name.startswith(PREFIX)), key=lambda n: (len(n), n))
    return [flags.pop(name) for name in names]


def is_last(task: str, flags: Sequence[Argument]) -> bool:
    """Otherwise what follows `--` may be for another task: a later one, or one that calls this."""
    count = _count_after(task, flags)
    return count is not None and count <= sum(flag.positional for flag in flags)


def refuse_remainder(task: str | None) -> None:
    if not (remainder := _split()[1]):
        return
    fix = f"remove them, and see `gpuready {task} --help`" if task else "see `gpuready --help`"
    shown = redact(shlex.join(remainder))
    raise UserError(f"{task or 'gpuready'} does not take words after --: {shown:.80}", fix)


def with_remainder(task: str, words: Sequence[str]) -> list[str]:
    if flag := next((word for word in words if word.startswith("-") and word != "-"), None):
        raise UserError(
            f"{task} does not take {flag:.80}", f"see `gpuready {task} --help`, or put -- before it"
        )
    return [*words, *_split()[1]]
