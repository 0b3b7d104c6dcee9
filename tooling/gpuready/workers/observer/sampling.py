"""A large dataset is prepared from a sample of its rows, and keeps its real length."""

from __future__ import annotations

import inspect
import itertools
import sys
import uuid
from typing import Any

from gpuready.workers.observer import script
from gpuready.workers.observer.record import note, record, settings, wrap

# Of each dataset. A trainer's own preparation takes about a second for each megabyte.
_MOST_ROWS, _MOST_BYTES = 10_000, 16 * 2**20
_TRACED_CALLS = 100
_has_seed = False


def limit_datasets(module: Any) -> None:
    def sampled(run: Any, rows: Any, function: Any = None, *args: Any, **kwargs: Any) -> Any:
        # Otherwise it pickles the function with its tokenizer, to look in a cache that is empty.
        kwargs["new_fingerprint"] = uuid.uuid4().hex
        most = min(_MOST_ROWS, _MOST_BYTES * len(rows.data) // max(rows.data.nbytes, 1) + 1)
        if function is None or len(rows) <= most or settings["find"]:
            return _mapped(run, rows, function, *args, **kwargs)
        note(rows_read=max(record.get("rows_read", (0, 0)), (most, len(rows)), key=lambda n: n[1]))
        result = _mapped(run, _resampled(rows, most), function, *args, **kwargs)
        return _resampled(result, round(len(result) * len(rows) / most))

    wrap(module.Dataset, "map")(sampled)
    wrap(module.Dataset, "filter")(sampled)
    wrap(module.Dataset, "save_to_disk")(_alone)
    wrap(module.DatasetBuilder, "download_and_prepare")(_alone)


def follow_seed(module: Any) -> None:
    """Given no seed, `datasets` takes one from NumPy's global state, which `set_seed` seeds."""

    @wrap(module, "seed")
    def _(run: Any, seed: Any = None) -> None:
        global _has_seed
        _has_seed = seed is not None
        run(seed)


def follow_splits(module: Any) -> None:
    @wrap(module.Dataset, "train_test_split")
    def _(run: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(inspect.signature(run).parameters, args, strict=False)) | kwargs
        is_seeded = _has_seed or given.get("seed") is not None or given.get("generator")
        if given.get("shuffle", True) and not is_seeded and (line := script.users_line()):
            note(unseeded_split=line)
        return run(*args, **kwargs)


def _alone(run: Any, *args: Any, **kwargs: Any) -> Any:
    """Each further process would import the whole trainer again."""
    return run(*args, **{key: value for key, value in kwargs.items() if key != "num_proc"})


def _mapped(run: Any, rows: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Tracing halves Python's speed, so a library's own function is traced only at first."""
    trace, code, calls = sys.gettrace(), getattr(function, "__code__", None), itertools.count()
    if not (trace and code) or script.is_users(code.co_filename):
        return _alone(run, rows, function, *args, **kwargs)

    def untraced(*args: Any, **kwargs: Any) -> Any:
        if next(calls) == _TRACED_CALLS:
            sys.settrace(None)
        return function(*args, **kwargs)

    try:
        return _alone(run, rows, untraced, *args, **kwargs)
    finally:
        sys.settrace(trace)


def _resampled(rows: Any, count: int) -> Any:
    """Evenly spaced, or each repeated."""
    import numpy

    return rows.select(numpy.arange(count) * len(rows) // count) if count else rows
