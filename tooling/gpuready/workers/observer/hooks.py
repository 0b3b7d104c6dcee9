"""Patches the libraries that trainers share, as each is imported. Standard library only."""

from __future__ import annotations

import atexit
import importlib
import os
import sys
import sysconfig
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gpuready.workers.observer.record import failure_of, note, wrap

# For each library's module, the function of ours that patches it.
_PATCHES = {
    "datasets.builder": "batches.limit_datasets",
    "torch.distributed": "devices.fake_other_ranks",
    "torch.nn.parallel.distributed": "devices.keep_gradients",
    "transformers.training_args": "devices.patch_arguments",
    "transformers.modeling_utils": "models.patch_loading",
    "transformers.generation.utils": "steps.shorten_generation",
    "transformers.trainer": "training.patch_trainer",
}
_opened: set[str] = set()


def _patch(module: ModuleType) -> None:
    ours, _, function = _PATCHES[module.__name__].partition(".")
    getattr(importlib.import_module(f"{__package__}.{ours}"), function)(module)


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _PATCHES:
            return None
        others = (
            finder.find_spec(name, path, target) for finder in sys.meta_path if finder != self
        )
        if (spec := next(filter(None, others), None)) and spec.loader:

            @wrap(spec.loader, "exec_module")
            def _(execute: Any, module: ModuleType) -> None:
                execute(module)
                _patch(module)

        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for name in _PATCHES.keys() & sys.modules.keys():
        _patch(sys.modules[name])

    @wrap(sys, "excepthook")
    def _(show: Any, kind: type, error: BaseException, traceback: Any) -> None:
        note(failure=failure_of(error))
        show(kind, error, traceback)

    def remember(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str):
            _opened.add(os.path.abspath(arguments[0]))

    sys.addaudithook(remember)
    atexit.register(_note_inputs)


def _note_inputs() -> None:
    """A rehearsal is remembered until one of these changes."""
    if "transformers.trainer" not in sys.modules:
        return
    modules = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
    installed = (
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        "/proc",
        "/sys",
        "/dev",
    )
    files = {os.path.abspath(file) for file in modules if isinstance(file, str)} | _opened
    note(inputs=sorted(f for f in files if not f.startswith(installed) and os.path.isfile(f)))
