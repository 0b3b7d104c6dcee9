"""The user's own code sees the card that was named, and the libraries see a CPU.

Libraries that are told of a GPU go on to use it, for random numbers and kernels.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from gpuready.workers.messages.observer import Card
from gpuready.workers.observer import script
from gpuready.workers.observer.record import settings, wrap

_LAUNCHERS = tuple(map(os.path.normpath, ("commands/launch.py", "torch/distributed/run.py")))
_DO_NOTHING = (
    "set_device", "synchronize", "empty_cache", "ipc_collect", "init", "reset_peak_memory_stats",
    "reset_max_memory_allocated", "reset_max_memory_cached", "reset_accumulated_memory_stats",
    "set_per_process_memory_fraction", "set_rng_state", "set_rng_state_all",
)  # fmt: skip
_USED = (
    "memory_allocated", "memory_reserved", "memory_cached", "max_memory_allocated",
    "max_memory_reserved",
)  # fmt: skip
_CPU_PLACES = ("device", "map_location")


class _Event:
    def __init__(self, *_: Any, **__: Any):
        self.record()

    def record(self, *_: Any) -> None:
        self.time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: _Event) -> float:
        return 1000 * (end.time - self.time)


def visible_cards() -> int:
    """Of the card that was named. A mask that is empty is the rehearsal's own."""
    count = settings["card"]["count"] if settings["card"] else 0
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    return min(count, len(mask.split(","))) if mask else count


def _answers(torch: Any, card: Card) -> dict[str, Callable[..., Any]]:
    major, minor = card["capability"]
    properties = SimpleNamespace(
        name=card["name"], total_memory=card["memory"], major=major, minor=minor,
        multi_processor_count=1,
    )  # fmt: skip
    fixed = {
        **dict.fromkeys(_DO_NOTHING),
        **dict.fromkeys(_USED, card["memory"] // 4),
        "current_device": 0, "get_device_name": card["name"], "is_bf16_supported": major >= 8,
        "get_device_capability": (major, minor), "get_device_properties": properties,
        "mem_get_info": (card["memory"], card["memory"]), "memory_summary": "",
        "memory_stats": defaultdict(int), "is_available": True, "utilization": 0,
        "get_rng_state": torch.get_rng_state(), "get_rng_state_all": [torch.get_rng_state()],
        "device": contextlib.nullcontext(),
    }  # fmt: skip
    answers = {name: lambda *_, value=value, **__: value for name, value in fixed.items()}
    return {**answers, "device_count": visible_cards, "Event": _Event}


def _for_users(owner: Any, name: str, answer: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    def choose(*args: Any, **kwargs: Any) -> Any:
        file = script.caller()
        sees_card = script.is_users(file) or file.endswith(_LAUNCHERS)
        return (answer if sees_card else original)(*args, **kwargs)

    if isinstance(original, type):  # libraries test for it
        tests = {
            "__call__": lambda _, *args, **kwargs: choose(*args, **kwargs),
            "__instancecheck__": lambda _, item: isinstance(item, original),
        }
        setattr(owner, name, type("Chooser", (type(original),), tests)(name, (original,), {}))
    else:
        setattr(owner, name, functools.wraps(original)(choose))


def _on_cpu(place: Any) -> Any:
    is_named = isinstance(place, str) or type(place).__name__ == "device"
    return "cpu" if type(place) is int or (is_named and str(place).startswith("cuda")) else place


def _moved(call: Any, *args: Any, **kwargs: Any) -> Any:
    args = tuple(item if type(item) is int else _on_cpu(item) for item in args)
    return call(*args, **kwargs | {k: _on_cpu(kwargs[k]) for k in _CPU_PLACES if k in kwargs})


def show_card(torch: Any) -> None:
    if (card := settings["card"]) is None:
        return
    for name, answer in _answers(torch, card).items():
        if hasattr(torch.cuda, name):
            _for_users(torch.cuda, name, answer)
    if accelerator := getattr(torch, "accelerator", None):
        _for_users(accelerator, "is_available", lambda: True)
        _for_users(accelerator, "device_count", visible_cards)
        _for_users(accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    _for_users(torch, "Generator", lambda *_, make=torch.Generator, **__: make())
    _for_users(torch.backends.mps, "is_available", lambda: False)

    class OnCpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        """For the functions that make tensors, which are too many to wrap."""

        def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if kwargs and "device" in kwargs:
                kwargs = {**kwargs, "device": _on_cpu(kwargs["device"])}
            return call(*args, **kwargs or {})

    OnCpu().__enter__()
    tensor = torch.Tensor
    tensor.cuda = tensor.pin_memory = lambda self, *_, **__: self
    tensor.is_cuda = property(lambda _: script.is_users(script.caller()))
    wrap(torch, "load")(_moved)
    wrap(torch, "set_default_device")(lambda choose, place: choose(_on_cpu(place)))

    @wrap(tensor, "to")
    def _(move: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        return _moved(move, self, *map(_on_cpu, args[:1]), *args[1:], **kwargs)
