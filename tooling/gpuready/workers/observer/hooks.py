"""Patches the libraries that trainers share, as each is imported. Standard library only."""

from __future__ import annotations

import atexit
import faulthandler
import importlib
import os
import signal
import sys
import sysconfig
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gpuready.workers.observer import failures, programs, saves, surroundings
from gpuready.workers.observer.record import note, settings, wrap

# For each library's module, the functions of ours that patch it.
_PATCHES = {
    "datasets.builder": ["sampling.limit_datasets"],
    "torch.distributed": ["devices.fake_other_ranks"],
    "torch.nn.parallel.distributed": ["devices.keep_gradients"],
    "transformers.training_args": ["devices.patch_arguments"],
    "transformers.tokenization_utils_base": ["batches.follow_tokenizers"],
    "transformers.modeling_utils": ["models.patch_loading", "saves.follow_models"],
    "transformers.generation.utils": ["steps.shorten_generation"],
    "transformers.trainer": ["training.patch_trainer"],
    "bitsandbytes.nn.modules": ["devices.unpack_once"],
    "peft.peft_model": ["models.patch_adapters", "saves.follow_adapters"],
}
_PATCHES_FOR_SCRIPTS = {
    "numpy.random": ["sampling.follow_seed"],
    "datasets.arrow_dataset": ["sampling.follow_splits"],
    "torch": ["card.show_card", "loops.patch_torch", "saves.follow_torch"],
    "torch.distributed.run": ["launchers.patch_torchrun"],
    "accelerate.commands.launch": ["launchers.patch_accelerate"],
    "accelerate.accelerator": ["devices.patch_accelerator"],
    "transformers.utils.quantization_config": ["models.patch_quantization"],
    "peft.config": ["models.mark_adapters"],
}
_opened: set[str] = set()


def _patch(module: ModuleType) -> None:
    for patch in _PATCHES[module.__name__]:
        ours, _, function = patch.partition(".")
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
    if is_script := settings["root"] is not None:
        programs.stand_in_for_pip()
        surroundings.install()
        sys.addaudithook(saves.audit)
        _PATCHES.update(_PATCHES_FOR_SCRIPTS)
    else:
        sys.addaudithook(_remember)
        atexit.register(_note_inputs)
    sys.meta_path.insert(0, _Finder())
    for name in [name for name in _PATCHES if name in sys.modules]:
        _patch(sys.modules[name])
    failures.install(is_script=is_script)
    if sys.platform != "win32":  # so that we can say where a program was when its time ran out
        stack = os.path.join(settings["scratch"], "stacks")
        faulthandler.register(
            signal.SIGTERM, os.open(stack, os.O_WRONLY | os.O_CREAT | os.O_APPEND), chain=True
        )


def _remember(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(arguments[0], str):
        _opened.add(os.path.abspath(arguments[0]))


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
