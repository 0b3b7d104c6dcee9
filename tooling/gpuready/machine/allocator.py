"""The settings of torch's CUDA allocator, read as torch reads them. Checked on 2.4.1 and 2.14.1."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpuready.machine.gpu import Pair

NEWEST_KNOWN = (2, 14)


class _Value(NamedTuple):
    wanted: str
    accepts: Callable[[str], bool]


def _number(wanted: str, accepts: Callable[[float], bool]) -> _Value:
    """Like C's `strtod`, torch stops at the first letter, so 128MB is 128."""

    def read(text: str) -> bool:
        found = re.match(r"[-+]?(\d+\.?\d*|\.\d+)(e-?\d+)?", text)
        return found is not None and accepts(float(found[0]))

    return _Value(wanted, read)


_SWITCH = _Value("True or False", lambda text: text in ("True", "False"))
_NUMBER = _number("a number", lambda _: True)
_POWER_OF_TWO = _number("a power of two", lambda n: n in [2**power for power in range(32)])
_OPTIONS = {
    "backend": _Value("native or cudaMallocAsync", lambda t: t in ("native", "cudaMallocAsync")),
    "expandable_segments": _SWITCH,
    "garbage_collection_threshold": _number("a share between 0 and 1", lambda n: 0 < n < 1),
    "max_split_size_mb": _number("a number above 20", lambda n: not 0 <= n < 20),
    "pinned_num_register_threads": _POWER_OF_TWO,
    "pinned_use_cuda_host_register": _SWITCH,
    "pinned_use_hip_host_register": _SWITCH,
    "release_lock_on_cudamalloc": _SWITCH,
    "release_lock_on_hipmalloc": _SWITCH,
    "roundup_power2_divisions": _Value(
        "a power of two, or a list", lambda t: t.startswith("[") or _POWER_OF_TWO.accepts(t)
    ),
}
# These came with torch 2.6 or later. One that a later release still lacks fails at the launch.
_NEWER_OPTIONS = {
    "graph_capture_record_stream_reuse": _SWITCH,
    "large_segment_size_mb": _NUMBER,
    "max_non_split_rounding_mb": _NUMBER,
    "per_process_memory_fraction": _number("a share from 0 to 1", lambda n: 0 <= n <= 1),
    "pinned_free_catch_all": _SWITCH,
    "pinned_max_cached_size_mb": _NUMBER,
    "pinned_max_round_threshold_mb": _NUMBER,
    "pinned_reserve_segment_size_mb": _NUMBER,
    "pinned_use_background_threads": _SWITCH,
    "throw_on_cudamalloc_oom": _SWITCH,
}


def variable_in_use(environment: Mapping[str, str], torch: Pair) -> str | None:
    names = ["PYTORCH_CUDA_ALLOC_CONF", *["PYTORCH_ALLOC_CONF"] * (torch >= (2, 10))]
    return next((name for name in names if name in environment), None)


def problem(settings: str, torch: Pair) -> str | None:
    """Why this release of torch would refuse them."""
    options = _options(torch)
    if torch < (2, 6):  # later releases take 20 itself
        options["max_split_size_mb"] = _number("a number above 20", lambda n: not 0 <= n < 21)
    elif "large_segment_size_mb" in settings:  # which then is the least
        options["max_split_size_mb"] = _NUMBER
    for item in _items(re.sub(r"\s", "", settings)):
        name, colon, value = item.partition(":")
        if not colon:
            return f"{item!r} is not of the form option:value"
        if name not in options and (torch <= NEWEST_KNOWN or _nearest(name, torch) != name):
            return f"it has no option {name!r}"
        if name in options and not options[name].accepts(value):
            return f"{name} takes {options[name].wanted}, not {value!r}"
    return None


def corrected(settings: str, torch: Pair) -> str:
    """The settings with their slips put right, and without those that are beyond that."""
    tidied = re.sub(r"\s*([:,\[])\s*", r"\1", re.sub(r"['\"]", "", settings).replace("=", ":"))
    kept = []
    for item in _items(re.sub(r"[;\s]+", ",", tidied.strip())):
        name, _, value = item.partition(":")
        name = _nearest(name.lower(), torch)
        if _options(torch).get(name) is _SWITCH:
            value = {"1": "True", "0": "False"}.get(value, value.capitalize())
        if not problem(item := f"{name}:{value}", torch):
            kept.append(item)
    return ",".join(kept)


def _options(torch: Pair) -> dict[str, _Value]:
    return _OPTIONS | (_NEWER_OPTIONS if torch >= (2, 6) else {})


def _items(settings: str) -> list[str]:
    """Split at the commas outside brackets. One more at the end is allowed."""
    return re.split(r",(?![^\[]*\])", settings.removesuffix(",")) if settings else []


def _nearest(name: str, torch: Pair) -> str:
    return next(iter(difflib.get_close_matches(name, _options(torch), cutoff=0.85)), name)
