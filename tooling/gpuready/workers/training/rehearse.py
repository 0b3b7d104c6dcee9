"""The real trainer on a small copy of the model: two steps, a save and a resume."""

from __future__ import annotations

import gc
import heapq
import re
import tempfile
from array import array
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpuready.workers.messages.training import (
    REHEARSAL,
    ModelJob,
    RehearsalRequest,
    Rehearsed,
    RunRequest,
    TrainingJob,
)
from gpuready.workers.protocol import Stage
from gpuready.workers.token_store import IGNORED_LABEL, TokenReader, TokenWriter

# Attention's cost grows with the square of the length, and on a CPU length chooses no kernel.
_LONGEST_ON_A_CPU = 2048


class SmallCopy(NamedTuple):
    layers: int | None  # None if none could be made
    largest_trained: int  # weights in one tensor of the real adapter


@REHEARSAL.handler
def handle(request: RehearsalRequest) -> Iterator[Rehearsed | Stage]:
    # Windows cannot delete a file that is mapped, as weights and tokens are until they are freed.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        layers = yield from _rehearse(request, scratch)
        gc.collect()
    yield {"layers": layers}


def _rehearse(request: RehearsalRequest, scratch: str) -> Generator[Stage, None, int | None]:
    job = request["job"]
    yield Stage("importing the trainer")
    from gpuready.workers.training import run, trainer

    copy = yield from save_small_copy(job["model"], request["shapes"], Path(scratch, "model"))
    if copy.layers is not None:
        _shorten(job, Path(scratch))
        output = Path(scratch, "output")
        first: RunRequest = {
            "job": job,
            "output": str(output),
            "max_steps": 2,
            "resume_step": 0,
            "adapter_files": {},
        }
        yield Stage("training")
        run.train(first, rehearsal=True)
        yield Stage("resuming from a checkpoint")
        checkpoint = str(output / "checkpoint-1")
        arguments = trainer.make_arguments(job, str(Path(scratch, "resumed")), 2)
        resumed = trainer.make_trainer(job, arguments, checkpoint=checkpoint)
        resumed.train(resume_from_checkpoint=checkpoint)
        yield Stage("an optimizer step on the real adapter's largest weight")
        _step_optimizer(resumed, copy.largest_trained)
        yield Stage("loading the saved adapter")
        _load_adapter(job["model"], output / "adapter")
    return copy.layers


def save_small_copy(
    job: ModelJob, shapes: dict[str, tuple[int, ...]], folder: Path
) -> Generator[Stage, None, SmallCopy]:
    """Try the real weights' names and the real adapter, then point `job` at a small copy.

    That is saved, so that it is loaded and quantized as the real one will be.
    """
    from gpuready.workers.training.adapter import add_adapter
    from gpuready.workers.training.model import load_on_meta
    from gpuready.workers.training.small_model import make_small_model, without_numbers

    yield Stage("loading the model")
    real = load_on_meta(job, shapes)
    yield Stage("adding the adapter")
    tuned = add_adapter(real, job)
    adapted = getattr(tuned, "targeted_module_names", ())
    largest = max((p.numel() for p in tuned.parameters() if p.requires_grad), default=0)
    yield Stage("making a small copy of the model")
    if (small := make_small_model(job)) is None:
        return SmallCopy(None, largest)
    small.save_pretrained(folder)
    job["folder"] = str(folder)
    if lora := job["lora"]:
        vocabulary = small.config.get_text_config().vocab_size
        lora["token_ids"] = sorted({token % vocabulary for token in lora["token_ids"]})
    if lora and adapted and re.search(r"\d", str(lora["targets"])):  # perhaps layers that it lacks
        lora["targets"] = "|".join(sorted(set(map(without_numbers, adapted))))
    return SmallCopy(getattr(small.config.get_text_config(), "num_hidden_layers", 0), largest)


def _step_optimizer(trainer: Any, size: int) -> None:
    """bitsandbytes quantizes the state only from 4,096 weights, and pages it only from 100,000."""
    import torch

    weight = torch.nn.Parameter(torch.ones(size, device=trainer.args.device))
    kind, options = trainer.get_optimizer_cls_and_kwargs(trainer.args, trainer.model)
    weight.grad = torch.ones_like(weight)
    kind([weight], **options | {"lr": 0.1}).step()
    if not (weight < 1).all():
        raise ValueError(f"{kind.__name__} left weights unchanged")


def _load_adapter(job: ModelJob, folder: Path) -> None:
    import peft

    from gpuready.workers.training.model import load_model

    peft.PeftModel.from_pretrained(load_model(job), folder)


def _shorten(job: TrainingJob, scratch: Path) -> None:
    from gpuready.workers.training.model import read_config

    vocabulary = read_config(job["model"]).get_text_config().vocab_size
    arguments = job["arguments"]
    batches = arguments["gradient_accumulation_steps"] = min(
        arguments["gradient_accumulation_steps"], 2
    )
    batch = arguments["per_device_train_batch_size"] = min(
        arguments["per_device_train_batch_size"], 2
    )
    # A warm-up as long as these two steps would try what the real run never meets.
    arguments["warmup_steps"] = int(bool(arguments["warmup_steps"] or job["warmup_ratio"]))
    job["warmup_ratio"], arguments["report_to"] = 0, "none"
    arguments["eval_steps"] = arguments["eval_steps"] and 1
    arguments["save_steps"], job["checkpoints_kept"] = 1, 2
    rows = scratch / "tokens"
    copy_longest_rows(
        Path(job["tokens"]["train"]), rows, batches * batch, vocabulary, job["model"]["device"]
    )
    job["tokens"] = {"train": str(rows), "eval": str(rows)}
    job["pad_id"] %= vocabulary


def copy_longest_rows(source: Path, folder: Path, count: int, vocabulary: int, device: str) -> None:
    reader = TokenReader(source)
    folder.mkdir()
    with TokenWriter(folder) as writer:
        for index in heapq.nlargest(count, range(len(reader)), key=reader.length):
            row = reader[index]
            ids = array("I", (token % vocabulary for token in row["input_ids"]))
            trained = bytearray(label != IGNORED_LABEL for label in row["labels"])
            if device == "cpu" and len(ids) > _LONGEST_ON_A_CPU:
                end = max(trained.rindex(1) + 1, _LONGEST_ON_A_CPU)
                kept = slice(end - _LONGEST_ON_A_CPU, end)
                ids, trained = ids[kept], trained[kept]
            writer.add(ids, trained)
