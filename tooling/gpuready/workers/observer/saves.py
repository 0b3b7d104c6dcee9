"""What the program saves, and the checkpoints that the rehearsal jumps over."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpuready.workers.observer import script
from gpuready.workers.observer.record import STARTED, note, record, wrap
from gpuready.workers.observer.steps import Library

_MOST_CHECKPOINTS = 200
# Where the program itself saved a model or a file, with how many trainings had begun by then.
saved: list[tuple[Path, int]] = []


def release(path: Any) -> None:
    """A large file of the user's is a link in the shadow, which must go before it is replaced."""
    if not isinstance(path, str | os.PathLike):
        return
    for file in Path(path).rglob("*") if os.path.isdir(path) else [Path(path)]:
        if file.is_symlink() and file.is_file() and script.is_users(str(file.parent.resolve())):
            file.unlink()


def _saving(save: Any, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    for pattern in ("*model*.safetensors", "*model*.bin", "tokenizer*"):
        for file in Path(save_directory).glob(pattern):
            release(file)
    if not Library.depth:
        saved.append((Path(save_directory).absolute(), len(record["trainings"])))
    return save(model, save_directory, *args, **kwargs)


def follow_models(module: Any) -> None:
    wrap(module.PreTrainedModel, "save_pretrained")(_saving)


def follow_adapters(module: Any) -> None:
    wrap(module.PeftModel, "save_pretrained")(_saving)


def follow_torch(torch: Any) -> None:
    @wrap(torch, "save")
    def _(save: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, str | os.PathLike) and not Library.depth:
            release(f)
            saved.append((Path(f).absolute(), len(record["trainings"])))
        save(obj, f, *args, **kwargs)


def audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and arguments[2] & os.O_TRUNC and not os.path.isdir(str(arguments[0])):
        release(arguments[0])
    elif event in ("os.remove", "os.rename", "shutil.rmtree") and not Library.depth:
        with contextlib.suppress(OSError, TypeError):
            if os.stat(arguments[0]).st_mtime < STARTED and (line := script.users_line()):
                note(deletes=list(dict.fromkeys([*record.get("deletes", []), line])))


def fill_in_checkpoints(args: Any, written: Sequence[int], steps: Sequence[int]) -> None:
    """A script may load one by its name. `steps` are those at which the real run saves."""
    folders = {step: Path(args.output_dir, f"checkpoint-{step}") for step in written}
    if not (written and folders[written[-1]].is_dir()):
        return
    # Which is the best is not known, so then any may be kept.
    limit = None if args.load_best_model_at_end else args.save_total_limit
    kept = steps[-(limit or _MOST_CHECKPOINTS) :]
    for step in kept:
        if not (folder := Path(args.output_dir, f"checkpoint-{step}")).exists():
            shutil.copytree(folders[written[-1]], folder, copy_function=os.link)
    for step in written[:-1] if limit and not args.metric_for_best_model else ():
        if step not in kept:
            shutil.rmtree(folders[step], ignore_errors=True)
