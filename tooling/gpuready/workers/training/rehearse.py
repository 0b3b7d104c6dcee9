"""The real trainer on a miniature of the model: two steps, a save and a resume."""

from __future__ import annotations

import copy
import heapq
import os
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpuready.workers.protocol import Message, explain
from gpuready.workers.token_store import IGNORED_LABEL, TokenReader, TokenWriter

_LAYERS = 2
# These sizes cost most of the time and choose no kernels. Widths of heads and the like do.
_AT_MOST = {"vocab_size": 1024, "intermediate_size": 256, "moe_intermediate_size": 128}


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
    from gpuready.workers.training import run, trainer

    yield "building the model"
    vocabulary = _save_miniature(job, scratch / "model")
    training = job["recipe"]["training"]
    training |= {"gradient_accumulation_steps": min(training["gradient_accumulation_steps"], 2)}
    training |= {"per_device_train_batch_size": min(training["per_device_train_batch_size"], 2)}
    training |= {"save_steps": 1, "save_total_limit": 2}
    rows = training["gradient_accumulation_steps"] * training["per_device_train_batch_size"]
    longest = _longest_rows(Path(job["tokens"]["train"]), rows, vocabulary, scratch / "tokens")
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
    if not any(parameter.any() for parameter in saved):
        raise ValueError("two steps left the adapter as it began")


def _save_miniature(job: Message, folder: Path) -> int:
    """Saved, so that it is loaded and quantized just as the real one will be."""
    import transformers

    from gpuready.workers.training.model import read_config

    config = read_config(job)
    text = config.get_text_config()
    layers = text.num_hidden_layers
    for name, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == layers > _LAYERS and "layer" in name:
            other_kind = next((kind for kind in value if kind != value[0]), value[0])
            setattr(text, name, [value[0], other_kind])
    text.num_hidden_layers = min(layers, _LAYERS)
    for name, most in _AT_MOST.items():
        if isinstance(getattr(text, name, None), int):
            setattr(text, name, min(getattr(text, name), most))
    text.pad_token_id = text.bos_token_id = text.eos_token_id = 0
    trusted = job["recipe"]["model"]["trust_remote_code"]
    model: Any = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trusted)
    model.save_pretrained(folder)
    return int(text.vocab_size)


def _longest_rows(source: Path, count: int, vocabulary: int, folder: Path) -> str:
    reader = TokenReader(source)
    folder.mkdir()
    with TokenWriter(folder) as writer:
        for index in heapq.nlargest(count, range(len(reader)), key=reader.length):
            row = reader[index]
            ids = array("I", (token % vocabulary for token in row["input_ids"]))
            writer.add(ids, bytearray(label != IGNORED_LABEL for label in row["labels"]))
    return str(folder)
