"""Losses and greedy answers of a model, without its adapter and then with it."""

from __future__ import annotations

import inspect
import logging
import math
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from tqdm import tqdm

from gpuready.workers.messages.evaluate import EVALUATE, Evaluated, EvaluateRequest
from gpuready.workers.protocol import KnownFault
from gpuready.workers.token_store import IGNORED_LABEL, TokenReader
from gpuready.workers.training.model import load_model, make_room_for

_LOGIT_POSITIONS = 2048  # at once: 1 GiB in float32, for a vocabulary of 128,000
_BATCH_ROWS, _BATCH_TOKENS = 32, 8192


@EVALUATE.handler
def handle(request: EvaluateRequest) -> Iterator[Evaluated]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    logging.getLogger("kernels").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)
    model = load_model(request["model"])
    make_room_for(model, request["token_ids"])
    # In place of the model's own, whose sampling and penalties would blur the comparison.
    model.generation_config = transformers.GenerationConfig(
        do_sample=False,
        use_cache=True,
        max_new_tokens=request["max_new_tokens"],
        eos_token_id=request["stop_ids"] or None,
        pad_token_id=min(request["stop_ids"], default=0),
    )
    # Before the adapter is loaded: disabling it would leave its trained biases and embeddings.
    yield _measure(model, request, "base")
    yield _measure(_with_adapter(model, request), request, "tuned")


def _with_adapter(model: Any, request: EvaluateRequest) -> Any:
    # peft would go on without them, and the base model would be compared with itself.
    warnings.filterwarnings("error", "Found missing adapter keys")
    try:
        tuned = peft.PeftModel.from_pretrained(
            model, request["adapter"], torch_device=str(model.device)
        )
    except torch.cuda.OutOfMemoryError:
        raise
    except (UserWarning, ValueError, RuntimeError) as error:
        name, reason = request["model"]["name"], " ".join(str(error).split())
        raise KnownFault(
            "model.damaged",
            f"the adapter does not fit {name}: {reason:.300}",
            "name the model that it was trained on with --model",
        ) from error
    return tuned.get_base_model()  # whose layers now hold the adapter


def _measure(model: Any, request: EvaluateRequest, name: str) -> Evaluated:
    print(f"Running the {name} model...", file=sys.stderr, flush=True)
    sequences, losses = TokenReader(Path(request["tokens"])), []
    model.eval()
    with torch.no_grad():
        for index in tqdm(range(len(sequences)), "loss", leave=False, disable=None):
            losses.append(loss := _summed_loss(model, **sequences[index]))
            if not math.isfinite(loss):
                code = "model.damaged" if name == "base" else "run.diverged"
                raise KnownFault(code, f"the {name} model's loss is {loss}")
        return {"losses": losses, "answers": _answer_all(model, request)}


def _summed_loss(model: Any, input_ids: list[int], labels: list[int]) -> float:
    ids, targets = (torch.tensor(items, device=model.device) for items in (input_ids, labels[1:]))
    selects = "logits_to_keep" in inspect.signature(model.forward).parameters
    total = 0.0
    for positions in (targets != IGNORED_LABEL).nonzero()[:, 0].split(_LOGIT_POSITIONS):
        options = {"logits_to_keep": positions} if selects else {}
        logits = model(input_ids=ids[None], use_cache=False, **options).logits[0]
        logits = logits if selects else logits[positions]
        loss = torch.nn.functional.cross_entropy(
            logits.float(), targets[positions], reduction="sum"
        )
        total += float(loss)
    return total


def _answer_all(model: Any, request: EvaluateRequest) -> list[list[int]]:
    """Longest first, so that a batch has little padding and memory runs out early if at all."""
    prompts, most = request["prompts"], _BATCH_ROWS
    waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    answers: dict[int, list[int]] = {}
    with tqdm(desc="answers", total=len(prompts), leave=False, disable=None) as bar:
        while waiting:
            fitting = _BATCH_TOKENS // (len(prompts[waiting[0]]) + request["max_new_tokens"])
            batch = waiting[: max(min(most, fitting), 1)]
            try:
                made = _answer(model, [prompts[index] for index in batch], request["stop_ids"])
            except torch.cuda.OutOfMemoryError:
                if not (most := len(batch) // 2):
                    raise
                continue
            answers.update(zip(batch, made, strict=True))
            waiting = waiting[len(batch) :]
            bar.update(len(batch))
            if bar.disable and waiting:
                print(f"{len(answers)}/{len(prompts)} answers", file=sys.stderr, flush=True)
    return [answers[index] for index in range(len(prompts))]


def _answer(model: Any, prompts: list[list[int]], stop_ids: list[int]) -> list[list[int]]:
    width, pad = max(map(len, prompts)), model.generation_config.pad_token_id
    ids = [[pad] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    output = model.generate(
        input_ids=torch.tensor(ids, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
    )
    return [
        row[: next((at + 1 for at, token in enumerate(row) if token in stop_ids), None)]
        for row in output[:, width:].tolist()
    ]
