"""Keeping the adapter of the evaluation with the lowest loss."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import transformers

from gpuready.workers.checkpoints import BEST
from gpuready.workers.training.trainer import Trainer, publish

_RECORD = "evaluation.json"


class KeepBest(transformers.TrainerCallback):  # type: ignore[misc]
    """It is on disk with its loss, so that it outlasts a stop and the checkpoints' rotation."""

    def __init__(self, trainer: Trainer):
        self._trainer, self._folder = trainer, Path(trainer.args.output_dir, BEST)
        record = self._folder / _RECORD
        self._best: tuple[int, float] | None = (
            tuple(json.loads(record.read_bytes())) if record.exists() else None
        )

    def on_evaluate(self, args: Any, state: Any, *_: Any, metrics: Any, **__: Any) -> None:
        step, loss = state.global_step, metrics["eval_loss"]
        if not args.eval_steps or not 0 < step < state.max_steps:
            return
        partial = self._trainer.save_adapter()  # whatever the loss, since every rank must take part
        is_better = loss < (self._best[1] if self._best else float("inf"))
        self._best = (step, loss) if is_better else self._best
        if partial and is_better:
            (partial / _RECORD).write_text(json.dumps(self._best), encoding="utf-8")
            shutil.rmtree(self._folder, ignore_errors=True)
            publish(partial, self._folder)
        elif partial:
            shutil.rmtree(partial)

    def publish(self, folder: Path, loss: float | None) -> tuple[int | None, float | None]:
        """The best adapter, which may be the last. Returns its step if there was a choice."""
        trainer, best = self._trainer, self._best
        partial = trainer.save_adapter()
        is_earlier = best is not None and loss is not None and not loss <= best[1]
        if partial and is_earlier:  # copied, since a longer run may go on from here
            shutil.copytree(self._folder, partial, dirs_exist_ok=True)
            (partial / _RECORD).unlink()
        if partial:
            publish(partial, folder)
        return best if best and is_earlier else (best and trainer.state.global_step, loss)
