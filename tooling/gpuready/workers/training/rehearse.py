"""The real trainer on a miniature of the model: two steps, a save and a resume."""

from __future__ import annotations

import copy
import heapq
import os
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path

from gpuready.workers.protocol import Message, explain
from gpuready.workers.token_store import IGNORED_LABEL, TokenReader, TokenWriter

# Attention's cost grows with the square of the length, and on a CPU length chooses no kernel.
_LONGEST_ON_A_CPU = 2048
_FIRST_LOSS_SCALE = 2**16


def handle(job: Message) -> Iterator[Message]:
    with tempfile.TemporaryDirectory() as scratch:
        stage = "starting"
        try:
            for stage in _rehearse(copy.deepcopy(job), Path(scratch)):
                yield {"stage": stage}
        except Exception as error:
            yield {"stage": stage, "error": explain(error)}


def _rehearse(job: Message, scratch: Path) -> Iterator[str]:
    yield "importing the trainer"
    from gpuready.workers.training import model, run, small_model, trainer

    if job["shapes"]:
        yield "reading the model's config"
        model.compare_with_weights(job, job["shapes"])
    yield "building the model"
    vocabulary = small_model.save(job, scratch / "model")
    training = job["recipe"]["training"]
    training |= {"gradient_accumulation_steps": min(training["gradient_accumulation_steps"], 2)}
    training |= {"per_device_train_batch_size": min(training["per_device_train_batch_size"], 2)}
    training |= {"save_steps": 1, "save_total_limit": 2}
    rows = training["gradient_accumulation_steps"] * training["per_device_train_batch_size"]
    longest = _longest_rows(job, rows, vocabulary, scratch / "tokens")
    job |= {
        "model_folder": str(scratch / "model"),
        "output": str(scratch / "output"),
        "tokens": {"train": longest, "eval": longest},
        "pad_id": job["pad_id"] % vocabulary,
        "max_steps": 2,
        "supervisor": os.getppid(),
    }
    yield "training"
    run.train(job)
    yield "resuming from a checkpoint"
    resumed = trainer.make_trainer(job | {"output": str(scratch / "resumed")}, [])
    resumed.train(resume_from_checkpoint=str(scratch / "output/checkpoint-1"))
    yield "loading the saved adapter"
    resumed.model.load_adapter(scratch / "output/adapter", "saved")
    saved = [p for name, p in resumed.model.named_parameters() if "_B.saved" in name]
    # In fp16, steps are skipped by design until the loss scale has fallen far enough.
    scaler = resumed.accelerator.scaler
    skipped = scaler is not None and scaler.get_scale() < _FIRST_LOSS_SCALE
    if not skipped and not any(parameter.any() for parameter in saved):
        raise ValueError("two steps left the adapter as it began")


def _longest_rows(job: Message, count: int, vocabulary: int, folder: Path) -> str:
    reader = TokenReader(Path(job["tokens"]["train"]))
    folder.mkdir()
    with TokenWriter(folder) as writer:
        for index in heapq.nlargest(count, range(len(reader)), key=reader.length):
            row = reader[index]
            ids = array("I", (token % vocabulary for token in row["input_ids"]))
            trained = bytearray(label != IGNORED_LABEL for label in row["labels"])
            if job["device"] == "cpu" and len(ids) > _LONGEST_ON_A_CPU:
                end = max(trained.rindex(1) + 1, _LONGEST_ON_A_CPU)
                kept = slice(end - _LONGEST_ON_A_CPU, end)
                ids, trained = ids[kept], trained[kept]
            writer.add(ids, trained)
    return str(folder)
