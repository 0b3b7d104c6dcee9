"""A worker's side of the conversation: a JSON request on stdin, JSON lines on stdout."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Message = dict[str, Any]


def serve(handle: Callable[[Message], Message | Iterator[Message]], mailbox: str | None) -> None:
    """Answer with what `handle` returns, or with each message as it yields it.

    Yielding lets the caller keep the results so far if the process then dies. Ranks under
    torchrun share their pipes, so they use files in the `mailbox` folder instead.
    """
    request = json.loads(Path(mailbox, "request").read_text() if mailbox else sys.stdin.read())
    rank = os.environ.get("LOCAL_RANK", "0")
    # Libraries print as they please, so they get stderr and the answers keep the real stdout.
    with open(Path(mailbox, f"answers-{rank}") if mailbox else os.dup(1), "w") as answers:
        os.dup2(2, 1)
        result = handle(request)
        for message in [result] if isinstance(result, dict) else result:
            print(json.dumps(message), file=answers, flush=True)


def explain(error: BaseException) -> str:
    """The first line of an exception's root cause, since wrappers tend to hide it."""
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
