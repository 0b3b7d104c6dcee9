"""Inside a real run: lets `watch` ask the Trainer for a checkpoint. Standard library only.

It changes nothing until it is asked. `diagnosis/saver.py` is the other side of its folder.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import sys
import time
from typing import Any

_FOLDER = os.environ.get("GPUREADY_SAVER", "")
_WAIT_SECONDS = 30  # to be ended, so that no other checkpoint is begun


def _path(name: str) -> str:
    return os.path.join(_FOLDER, name)


class _Run:
    def __init__(self) -> None:
        self._stepped, self._longest, self._is_saving = time.monotonic(), 0.0, False

    def on_train_begin(self, args: Any, state: Any, control: Any) -> None:
        self._stepped = time.monotonic()
        if not state.global_step and os.path.realpath(args.output_dir) == os.environ.get(
            "GPUREADY_RESUMES_IN"
        ):
            raise SystemExit(
                "\ngpuready watch: [run.cannot-resume] it began again at its first step, and was"
                " ended before it could write over its checkpoints"
            )
        self._tell(args, state)

    def on_step_end(self, args: Any, state: Any, control: Any) -> None:
        now = time.monotonic()
        self._longest, self._stepped = max(self._longest, now - self._stepped), now
        self._tell(args, state)
        if os.path.exists(_path("ask")) and state.global_step < state.max_steps:
            # Ranks must save together, and another may have passed this step a moment ago.
            with contextlib.suppress(FileExistsError):
                os.symlink(str(state.global_step + (args.world_size > 1)), _path("step"))
            if int(os.readlink(_path("step"))) == state.global_step:
                self._is_saving = control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any) -> None:
        if self._is_saving:
            self._is_saving = False
            os.mkdir(_path(f"saved-{args.process_index}"))
            time.sleep(_WAIT_SECONDS)

    def on_train_end(self, args: Any, state: Any, control: Any) -> None:
        self._tell(args, state, has_ended=True)

    def _tell(self, args: Any, state: Any, has_ended: bool = False) -> None:
        if not state.is_local_process_zero:
            return
        told = {
            "step": state.global_step,
            "steps": state.max_steps,
            "longest": self._longest,
            "folder": os.path.abspath(args.output_dir),
            "limit": args.save_total_limit or None,
            "ranks": args.world_size,
            # Ranks on other machines cannot see this folder.
            "can_save": int(os.environ.get("LOCAL_WORLD_SIZE", "1")) >= args.world_size,
            "has_ended": has_ended,
        }
        with open(partial := _path(f"{os.getpid()}.partial"), "w", encoding="utf-8") as file:
            json.dump(told, file)
        os.replace(partial, _path("state.json"))


def _patch(handler: Any) -> None:
    run = _Run()

    def after(event: Any) -> Any:
        @functools.wraps(event)
        def both(self: Any, args: Any, state: Any, *rest: Any, **named: Any) -> Any:
            control = event(self, args, state, *rest, **named)
            with contextlib.suppress(Exception):  # no fault of ours may end the run
                getattr(run, event.__name__)(args, state, control)
            return control

        return both

    for name in ("on_train_begin", "on_step_end", "on_save", "on_train_end"):
        setattr(handler, name, after(getattr(handler, name)))


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "transformers.trainer_callback":
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                with contextlib.suppress(AttributeError):
                    _patch(module.CallbackHandler)

            spec.loader.exec_module = execute_and_patch
        return spec


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if _FOLDER and "GPUREADY_OBSERVER" not in os.environ:  # a rehearsal is not the run
        sys.meta_path.insert(0, _Finder())
    ours = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)  # the environment's own, which this one hid
    sys.modules.setdefault(__name__, ours)


_start()
