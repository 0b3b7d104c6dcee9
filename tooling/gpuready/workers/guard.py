"""Ask a user's guard about each text. It is their code, so it may crash, hang or exit."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator

from gpuready.workers.messages.proofs import GUARD, GuardRequest


@GUARD.handler
def handle(request: GuardRequest) -> Iterator[bool]:
    sys.path[:0] = request["path"]
    module, _, function = request["guard"].partition(":")
    guard = getattr(importlib.import_module(module), function)
    for text in request["texts"]:
        answer = guard(text)
        # An object or a message is truthy whatever it says, so nothing else is accepted.
        if not isinstance(answer, bool):
            raise TypeError(f"it returned {answer!r:.60}, not True (allow) or False (block)")
        yield answer
