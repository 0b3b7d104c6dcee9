"""A worker's side of the conversation: a JSON request on stdin, JSON lines on stdout."""

from __future__ import annotations

import gc
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar

Request = TypeVar("Request")
Answer = TypeVar("Answer")

CAN_SAVE, STOP = "can-save", "stop"  # files in the mailbox
_mailbox: str | None = None


class Stage(NamedTuple):
    """Yielded before a part of the work, so that an error or a crash can be placed in it."""

    name: str


class Worker(Generic[Request, Answer]):
    """Ties a module of this package to the types that both sides are checked against."""

    def __init__(self, module: str):
        self.module = module

    def handler(
        self, function: Callable[[Request], Iterator[Answer | Stage]]
    ) -> Callable[[Request], Iterator[Answer | Stage]]:
        """Decorates that module's `handle`."""
        return function


class KnownFault(Exception):
    """A fault that the worker has diagnosed itself."""

    def __init__(self, code: str, message: str, fix: str | None = None):
        super().__init__(message)
        self.code, self.fix = code, fix


class Error(TypedDict):
    """The exception that ended a worker."""

    text: str
    code: str | None  # these two are a KnownFault's
    fix: str | None
    modules: list[str]  # the top-level modules in its traceback, outermost first
    missing_module: str | None


def serve(module: str, mailbox: str | None) -> None:
    """Send each answer as the module's `handle` yields it, so that a crash loses only the rest.

    Ranks under torchrun share their pipes, so they use files in the `mailbox` folder instead.
    """
    global _mailbox
    _mailbox = mailbox
    with open(os.path.join(mailbox, "request") if mailbox else os.dup(0), "rb") as file:
        request = json.load(file)
    rank = os.environ.get("LOCAL_RANK", "0")
    # Libraries print as they please, so they get stderr and the answers keep the real stdout.
    outbox = os.path.join(mailbox, f"answers-{rank}") if mailbox else os.dup(1)
    with open(outbox, "w", encoding="utf-8") as answers:
        os.dup2(2, 1)

        def send(**message: object) -> None:
            print(json.dumps(message), file=answers, flush=True)

        try:
            for item in _imported(module).handle(request):
                send(stage=item.name) if isinstance(item, Stage) else send(answer=item)
        except Exception as error:
            send(error=describe(error))
            if not isinstance(error, KnownFault):
                sys.excepthook(type(error), error, error.__traceback__)
            sys.stderr.flush()
            # An orderly exit could wait in NCCL for ranks that are waiting for this one.
            os._exit(1)


def _imported(module: str) -> Any:
    """Collecting garbage finds none in torch's imports, and takes a seventh of their time."""
    gc.disable()
    try:
        return importlib.import_module(f"gpuready.workers.{module}")
    finally:
        gc.freeze()
        gc.enable()


def offer_to_save() -> None:
    """From now on gpuready sends no signal, and the worker must heed `is_asked_to_stop`."""
    if _mailbox:
        with open(os.path.join(_mailbox, CAN_SAVE), "wb"):
            pass


def is_asked_to_stop() -> bool:
    """By gpuready or its death. If torchrun dies, gpuready ends and takes the mailbox away."""
    if _mailbox is None:
        return False
    return os.path.exists(os.path.join(_mailbox, STOP)) or not os.path.isdir(_mailbox)


def explain(error: BaseException) -> str:
    """The first line of an exception's root cause, since wrappers tend to hide it."""
    error = _causes(error)[-1]
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, KnownFault) else f"{type(error).__name__}: {first_line}"


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while chain[-1].__cause__ and not isinstance(chain[-1], KnownFault):
        chain.append(chain[-1].__cause__)
    return chain


def describe(error: BaseException) -> Error:
    import traceback

    chain = _causes(error)
    root = chain[-1]
    frames = (frame for link in chain for frame, _ in traceback.walk_tb(link.__traceback__))
    modules = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    return {
        "text": explain(error),
        "code": root.code if isinstance(root, KnownFault) else None,
        "fix": root.fix if isinstance(root, KnownFault) else None,
        "modules": list(dict.fromkeys(modules)),
        "missing_module": root.name if isinstance(root, ModuleNotFoundError) else None,
    }
