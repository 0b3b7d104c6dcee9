"""Time a few layers of a model at their real width, with random weights."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from gpuready.workers.messages.timing import TIMING, Timing, TimingRequest
from gpuready.workers.training import patches
from gpuready.workers.training.adapter import add_adapter
from gpuready.workers.training.model import build, dtype_of, read_config
from gpuready.workers.training.small_model import shallow, shrink_vocabulary

_SECONDS_A_PART, _MOST_REPEATS = 1.0, 7
_TOKEN_IDS = 64


@TIMING.handler
def handle(request: TimingRequest) -> Iterator[Timing]:
    transformers.logging.set_verbosity_error()
    job, model = request["model"], _few_layers(request)
    device, precision = job["device"], dtype_of(job["precision"])
    ids = torch.randint(_TOKEN_IDS, (request["rows"], request["length"]), device=device)
    width, weights = model.get_output_embeddings().in_features, dtype_of(request["weights"])
    head = torch.nn.Linear(width, request["vocabulary"], False, device, weights)
    head.requires_grad_(job["lora"] is None)
    hidden = torch.randn(request["head_tokens"], width, device=device, dtype=weights)
    hidden.requires_grad_()
    targets = torch.randint(request["vocabulary"], (len(hidden),), device=device)

    def batch(loss: Callable[[], Any]) -> None:
        with torch.autocast(device, precision, enabled=precision != torch.float32):
            with torch.no_grad():
                for _ in range(request["forward_passes"]):
                    loss()
            value = loss()
        value.backward()

    def through_layers() -> Any:
        return model(input_ids=ids, logits_to_keep=1).logits.float().square().mean()

    def through_head() -> Any:
        return torch.nn.functional.cross_entropy(head(hidden).float(), targets)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained)

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()

    yield {
        "layers": _seconds(lambda: batch(through_layers), device),
        "head": _seconds(lambda: batch(through_head), device),
        "optimizer": _seconds(update, device),
    }


def _few_layers(request: TimingRequest) -> Any:
    patches.use_fused_attention()
    job, weights = request["model"], dtype_of(request["weights"])
    config = shallow(read_config(job), request["layers"])
    vars(config).pop("quantization_config", None)  # the job says how it is quantized
    shrink_vocabulary(config.get_text_config())
    options = {"dtype": weights, "attn_implementation": job["attention"]}
    model = build(job, config, job["device"], **options)
    if quantization := job["quantization"]:
        model = type(model).from_pretrained(
            None,
            config=config,
            state_dict=model.state_dict(),
            device_map={"": job["device"]},
            use_kernels=False,
            quantization_config=transformers.BitsAndBytesConfig(
                load_in_4bit=quantization["bits"] == 4,
                load_in_8bit=quantization["bits"] == 8,
                bnb_4bit_quant_type=quantization["quant_type"],
                bnb_4bit_use_double_quant=quantization["double_quant"],
                bnb_4bit_compute_dtype=dtype_of(quantization["compute_dtype"]),
            ),
            **options,
        )
        patches.keep_4bit_weights_trainable(model)
    model.enable_input_require_grads()  # as for any layer but the real model's first
    return add_adapter(model, job).train()


def _seconds(work: Callable[[], None], device: str) -> float:
    """The median. The first call loads kernels and fills the allocator, and does not count."""
    times: list[float] = []
    while len(times) < 2 or (sum(times[1:]) < _SECONDS_A_PART and len(times) <= _MOST_REPEATS):
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
