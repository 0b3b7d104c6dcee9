"""Build the model as the run would, without its weights, and trace a batch through it."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from accelerate.utils import convert_to_fp32
from peft.tuners.lora import LoraLayer
from torch._subclasses.fake_tensor import FakeTensorMode

from gpuready.workers.messages.memory import (
    MEMORY_TRACE,
    Moment,
    Outcome,
    Sizes,
    Step,
    Trace,
    TraceRequest,
    is_trained,
)
from gpuready.workers.protocol import Stage, explain
from gpuready.workers.tracing import kernels
from gpuready.workers.tracing.ledger import Ledger
from gpuready.workers.tracing.repeats import Kind, layers_of, skip_repeats
from gpuready.workers.training import patches
from gpuready.workers.training.adapter import ALL_LINEAR, add_adapter
from gpuready.workers.training.lean import Shortcuts, find_shortcuts
from gpuready.workers.training.model import build, dtype_of, read_config

_PRIMES = (101, 103, 107, 109, 113, 127, 131, 137, 139, 149, 151, 157, 163, 167, 173)


@MEMORY_TRACE.handler
def handle(request: TraceRequest) -> Iterator[Outcome | Stage]:
    transformers.logging.set_verbosity_error()
    for step in request["steps"]:
        yield Stage("a training step of the full model")
        yield _outcome(step)


def _outcome(step: Step) -> Outcome:
    try:
        return {"trace": trace(step), "obstacle": None}
    except Exception as error:  # whether real tensors fail too is for the rehearsal to say
        if step["every_layer"]:
            return {"trace": None, "obstacle": explain(error)}
    return _outcome({**step, "every_layer": True})  # one layer may depend on another's insides


def trace(step: Step) -> Trace:
    job = step["model"]
    config = read_config(job)
    vars(config).pop("quantization_config", None)  # the job says how it is quantized
    attention = "eager" if job["attention"] == "eager" else None
    base = build(job, config, dtype=dtype_of(step["weights"]), attn_implementation=attention)
    shapes = {name: list(weight.shape) for name, weight in base.named_parameters()}
    layers, kinds = list(layers_of(base).values()), []
    if not step["every_layer"]:
        trains = functools.partial(_trains, step)
        kinds = skip_repeats(base, trains, job["gradient_checkpointing"])
    is_eager = _fuse_attention(base, job["attention"])
    with torch.device("meta"):
        model = add_adapter(base, job).train()
    if step["is_lean"]:
        patches.save_activations(model, job)
    rows = _prime(step, config, shapes)
    with FakeTensorMode(allow_non_fake_inputs=True), kernels.stand_ins(job["device"]):
        _make_fake(model, step)
        training, after_forward, width = _run(model, step, rows, kinds)
        with torch.no_grad():
            inference, *_ = _run(model.eval(), step, rows, kinds)
    sizes = functools.partial(_sizes, step)
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    is_tied = bool({*embedding.parameters()} & {*head.parameters()})
    return {
        "model": sizes(model, *(kind.first for kind in kinds for _ in range(kind.skipped))),
        "layer": max(map(sizes, layers), key=lambda s: s["frozen"] + s["trained"], default=sizes()),
        "embedding": sizes(embedding),
        "head": sizes() if is_tied else sizes(head),
        "largest_weight": max(torch.Size(shape).numel() for shape in shapes.values()),
        "training": training,
        "after_forward": after_forward,
        "inference": inference,
        "layer_inputs": len(layers) * step["length"] * width,
        "is_eager": is_eager,
        "may_chunk_loss": step["is_lean"] and _shortcuts(step).chunked_loss,
        "shapes": shapes,
    }


def _shortcuts(step: Step) -> Shortcuts:
    """They depend on the architecture, and not on how it is tuned."""
    keys = ("folder", "trust_remote_code", "attention")
    return _find_once(json.dumps({key: dict(step["model"])[key] for key in keys}))


@functools.cache
def _find_once(job: str) -> Shortcuts:
    return find_shortcuts(json.loads(job))


def _trains(step: Step, name: str) -> bool:
    """Whether that weight, or an adapter on it, learns."""
    if (lora := step["model"]["lora"]) is None:
        return is_trained(name, step["trained_names"])
    module, targets = name.rpartition(".")[0], lora["targets"]
    named = [*lora["target_parameters"], *lora["modules_to_save"]]
    if not (targets or named) or ALL_LINEAR in targets:
        return True
    if isinstance(targets, str) and re.fullmatch(targets, module):
        return True
    named += () if isinstance(targets, str) else targets
    return any(f".{each}." in f".{name}." for each in named)


def _fuse_attention(model: Any, asked: str | None) -> bool:
    """Returns whether it stays eager, as it does by default for a model that SDPA cannot serve."""
    default = model.config.get_text_config()._attn_implementation
    if asked == "eager" or (default == "eager" and asked in (None, "sdpa")):
        return True
    if getattr(model, "_supports_attention_backend", False):
        repeats_keys = asked in (None, "sdpa")
        patches.replace_attention(model, functools.partial(kernels.attend, repeats_keys))
        return False
    return bool(default == "eager")


def _prime(step: Step, config: Any, shapes: dict[str, list[int]]) -> int:
    length, lora = step["length"], step["model"]["lora"]
    sizes = {length - 1, length, length + 1, *itertools.chain(*shapes.values())}
    sizes |= {n for n in config.get_text_config().to_dict().values() if isinstance(n, int)}
    sizes |= {lora["r"], max(lora["token_ids"], default=0) + 1} if lora else set()
    return next(prime for prime in _PRIMES if all(size % prime for size in sizes if size))


def _is_expert(name: str, weight: Any) -> bool:
    return weight.dim() == 3 and "expert" in name and not weight.requires_grad


def _make_fake(model: Any, step: Step) -> None:
    job, upcasts = step["model"], step["upcasts"]
    twins: dict[Any, Any] = {}  # tied weights stay one tensor
    for name, weight in model.named_parameters():
        if job["lora"] is None:
            weight.requires_grad_(_trains(step, name))
        is_float32 = (
            upcasts == "all"
            or (upcasts == "norms" and weight.dim() == 1 and re.search("norm|ln", name))
            or (upcasts == "experts" and _is_expert(name, weight))
            or (weight.requires_grad and step["trains_in_float32"])
        )
        dtype = torch.float32 if is_float32 else weight.dtype
        twin = torch.empty(weight.shape, dtype=dtype, device="cpu")
        twins[weight] = torch.nn.Parameter(twin, weight.requires_grad)
    for buffer in model.buffers():
        twins[buffer] = torch.empty(buffer.shape, dtype=buffer.dtype, device="cpu")
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            table.update({name: twins.get(tensor) for name, tensor in table.items()})
    if quantization := job["quantization"]:
        kernels.pack(model, quantization, dtype_of(quantization["compute_dtype"]))
        for module in model.modules() if job["precision"] != "float32" else ():
            if isinstance(module, LoraLayer):  # as peft's own 4-bit layers do
                patches.leave_cast_to_autocast(module)


def _sizes(step: Step, *modules: Any) -> Sizes:
    sizes: Sizes = {"frozen": 0, "trained": 0, "trained_parameters": 0}
    quantization = step["quantizes_experts"] and step["model"]["quantization"]
    for module in modules:
        for name, weight in (*module.named_parameters(), *module.named_buffers()):
            count = weight.numel()
            if weight.requires_grad:
                sizes["trained"] += count * weight.element_size()
                sizes["trained_parameters"] += count
            elif quantization and _is_expert(name, weight):
                sizes["frozen"] += kernels.packed_bytes(count, quantization)
            else:
                sizes["frozen"] += count * weight.element_size()
    return sizes


def _run(model: Any, step: Step, rows: int, kinds: list[Kind]) -> tuple[list[Moment], Moment, int]:
    """The peaks, what the forward pass leaves, and the bytes of a token's hidden state."""
    weights = [*model.parameters(), *model.buffers()]
    ledger = Ledger(rows, model.config.get_text_config().vocab_size, weights)
    widths = []

    def enter_head(_: Any, inputs: tuple[Any, ...]) -> None:
        ledger.is_in_head = True
        widths.append(inputs[0].shape[-1] * inputs[0].element_size())
        if inputs[0].requires_grad:
            inputs[0].register_hook(lambda _: setattr(ledger, "is_in_head", False))

    def take_gradient(weight: Any) -> None:
        weight.grad = None
        ledger.add("gradients", weight.numel() * weight.element_size())

    for kind in kinds:
        kind.ledger = ledger
    is_training = torch.is_grad_enabled()
    for weight in weights:
        if is_training and weight.requires_grad:
            weight.register_post_accumulate_grad_hook(take_gradient)
    with model.get_output_embeddings().register_forward_pre_hook(enter_head), ledger:
        loss = _loss(model, step, rows)
        after_forward = ledger.now
        if is_training:
            loss.backward()
    return ledger.peaks(), after_forward, max(widths)


def _loss(model: Any, step: Step, rows: int) -> Any:
    ids = torch.zeros((rows, step["length"]), dtype=torch.long)
    is_mixed = step["model"]["precision"] != "float32"
    with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
        outputs = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids)
    return (convert_to_fp32(outputs) if is_mixed else outputs)["loss"]  # as accelerate does
