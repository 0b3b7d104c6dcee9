"""Starts the observer in every Python that has this folder on its path. Standard library only."""

import contextlib
import importlib
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    package = os.path.dirname(os.path.dirname(os.path.dirname(here)))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    # By its own folder alone: the folder above it has our NumPy and the like.
    spec = importlib.util.spec_from_file_location("gpuready", os.path.join(package, "__init__.py"))
    assert spec
    assert spec.loader
    spec.loader.exec_module(
        sys.modules.setdefault("gpuready", importlib.util.module_from_spec(spec))
    )
    importlib.import_module("gpuready.workers.observer.hooks").install()
    ours = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)  # the environment's own, which this one hid
    sys.modules.setdefault(__name__, ours)


_start()
