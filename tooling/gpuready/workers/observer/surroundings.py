"""What a script expects to have around it: a person to answer, Colab, trackers, GPU packages."""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import getpass
import importlib.util
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from gpuready.workers.messages.observer import NO_TOKEN
from gpuready.workers.observer import failures, script
from gpuready.workers.observer.record import (
    CannotObserve,
    do_without,
    note,
    record,
    settings,
    wrap,
)

_WAYS_OUT = ("quit", "exit", "q", "bye", "stop", "/quit", "/exit", "/bye", "n", "0", "")
_LONGEST_SLEEP, _MOST_SLEEPS = 0.05, 200
_importing: list[bool] = []  # not empty while a library is being imported


def _answers() -> Iterator[str]:
    """A chat is given one question, and then each word that may end it."""
    yield from itertools.chain.from_iterable([("Hello", *_WAYS_OUT)] * 3)


def _input(answers: Iterator[str], prompt: object = "") -> str:
    do_without("a person to answer input()")
    failures.made_up.add("answers")
    if (answer := next(answers, None)) is None:
        raise CannotObserve("it goes on asking for input")
    return "y" if re.search(r"\by(es)?/n", str(prompt), re.IGNORECASE) else answer


def _secret(*_: Any, **__: Any) -> str:
    return os.environ.get("HF_TOKEN", NO_TOKEN)


def _anything(**known: Any) -> Any:
    from unittest.mock import MagicMock

    return MagicMock(__version__="0", **known)


def _colab() -> Any:
    def mount(folder: str, *_: Any, **__: Any) -> None:
        for name in ("MyDrive", "My Drive"):
            os.makedirs(os.path.join(folder, name), exist_ok=True)

    def upload() -> dict[str, bytes]:
        """The data files of the working folder."""
        failures.made_up.add("answers")
        names = (n for n in sorted(os.listdir()) if n.endswith((".json", ".jsonl", ".csv", ".txt")))
        return {name: Path(name).read_bytes() for name in names}

    return _anything(**{"drive.mount": mount, "userdata.get": _secret, "files.upload": upload})


def _bitsandbytes() -> Any:
    """Without it, the layers that it would have replaced are still plain ones."""
    import torch

    def optimizer(parameters: Any, lr: float = 1e-3, *_: Any, **__: Any) -> Any:
        script.values["optim"] = "adamw_8bit"
        return torch.optim.AdamW(parameters, lr)

    layers = _anything(Linear4bit=torch.nn.Linear, Linear8bitLt=torch.nn.Linear)
    layers.modules = layers
    names = itertools.product(("", "Paged"), ("Adam", "AdamW", "Lion"), ("", "8bit", "32bit"))
    return _anything(nn=layers, optim=_anything(**dict.fromkeys(map("".join, names), optimizer)))


def _wandb() -> Any:
    class Config(dict[str, Any]):
        __getattr__ = dict.get

    def init(*_: Any, config: Any = None, **__: Any) -> Any:
        wandb.config.update(getattr(config, "__dict__", config) or {})
        return wandb

    wandb = _anything(config=Config(), init=init)
    return wandb


def _unsloth() -> Any:
    return importlib.import_module(f"{__package__}.unsloth").package()


_ALWAYS: dict[str, Callable[[], Any]] = {
    "google.colab": _colab,
    "kaggle_secrets": lambda: _anything(**{"UserSecretsClient.return_value.get_secret": _secret}),
    "unsloth": _unsloth,
    "mlflow": _anything,
    "tqdm.notebook": lambda: importlib.import_module("tqdm.std"),  # which needs no widgets
}
# The GPU machine may have these, so the rehearsal goes on without them.
_IF_ABSENT: dict[str, Callable[[], Any]] = {
    "bitsandbytes": _bitsandbytes,
    "wandb": _wandb,
    **dict.fromkeys(("IPython", "flash_attn", "swanlab", "trackio", "seaborn"), _anything),
}


@functools.cache
def _stand_in(package: str) -> Any | None:
    if package not in _ALWAYS and importlib.util.find_spec(package):
        return None
    if not package.startswith(("tqdm", "IPython")):
        do_without(package)
    return (_ALWAYS | _IF_ABSENT)[package]()


def _import(
    load: Any,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> Any:
    """A stand-in is kept out of `sys.modules`, where libraries would take it for the real one."""
    if level or _importing:
        return load(name, globals, locals, fromlist, level)
    top, is_users = name.partition(".")[0], script.is_users(script.caller())
    if is_users and top not in sys.stdlib_module_names:
        if top not in (imports := record.get("imports", {})) and (line := script.users_line()):
            note(imports=imports | {top: line})
        named = (key for key in _ALWAYS | _IF_ABSENT if f"{name}.".startswith(f"{key}."))
        if (package := next(named, None)) and (module := _stand_in(package)) is not None:
            if fromlist:
                return functools.reduce(getattr, name[len(package) :].split(".")[1:], module)
            inner = package.partition(".")[2]
            return SimpleNamespace(**{inner: module}) if inner else module
    with _quickly(is_library=not (is_users and _is_own_module(top))):
        module = load(name, globals, locals, fromlist, level)
    if is_users and name == "huggingface_hub":
        module.notebook_login = module.interpreter_login = _log_in
    return module


def _is_own_module(name: str) -> bool:
    loaded = getattr(sys.modules.get(name), "__spec__", None)
    spec = loaded if name in sys.modules else importlib.util.find_spec(name)
    return bool(spec and (spec.origin is None or script.is_users(spec.origin)))


@contextlib.contextmanager
def _quickly(*, is_library: bool) -> Iterator[None]:
    """Tracing and the collector would make importing torch take half as long again."""
    if not is_library:
        yield
        return
    trace, collects = sys.gettrace(), gc.isenabled()
    _importing.append(True)
    sys.settrace(None)
    gc.disable()
    try:
        yield
    finally:
        _importing.pop()
        sys.settrace(trace)
        if collects:
            gc.enable()


def _log_in(*_: Any, **__: Any) -> None:
    os.environ.setdefault("HF_TOKEN", NO_TOKEN)


def install() -> None:
    wrap(builtins, "__import__")(_import)
    builtins.input = functools.partial(_input, _answers())
    getpass.getpass = _secret
    sleeps = itertools.count()

    @wrap(time, "sleep")
    def _(sleep: Any, seconds: float) -> None:
        if seconds > _LONGEST_SLEEP and script.is_users(script.caller()):
            if next(sleeps) > _MOST_SLEEPS and not record["trainings"]:
                raise CannotObserve("it goes on waiting")
            seconds = _LONGEST_SLEEP
        sleep(seconds)

    if settings["stands_in"]:  # the GPU machine may be logged in
        _log_in()
