"""Peak tensor memory of a training step, traced on tensors that have shapes and no data."""

from __future__ import annotations

import gc
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from accelerate.utils import convert_to_fp32
from peft.tuners.lora import LoraLayer
from torch._subclasses.fake_tensor import (
    FakeTensorMode,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import Conv1D

from gpuready.workers.messages.training import (
    MEMORY_TRACE,
    Dtype,
    Quantization,
    Step,
    Trace,
    TraceRequest,
)
from gpuready.workers.protocol import Stage, explain
from gpuready.workers.training import patches
from gpuready.workers.training.adapter import add_adapter
from gpuready.workers.training.lean import find_shortcuts, take_shortcuts
from gpuready.workers.training.model import build, dtype_of, read_config

_TOKENS_A_CHUNK = 256  # of a loss that never holds the logits whole
# bitsandbytes keeps a scale for each 64 weights: a float, or a byte if that is quantized too.
_BITS_A_WEIGHT = {False: 4 + 32 / 64, True: 4 + 8 / 64 + 32 / 64 / 256}


class _LiveStorage(TorchDispatchMode):  # type: ignore[misc]
    """Counts every storage from its first use to its release, and remembers the highest total."""

    def __init__(self, vocabulary: int):
        super().__init__()
        self._vocabulary = vocabulary
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._live: Counter[str] = Counter()
        self.peak: Counter[str] = Counter()

    def count(self, tensor: Any, part: str) -> None:
        storage = tensor.untyped_storage()
        if storage not in self._seen:
            self._seen.add(storage)
            self._live[part] += storage.nbytes()
            weakref.finalize(storage, self._live.subtract, {part: storage.nbytes()})

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                is_logits = tensor.dim() > 1 and tensor.shape[-1] == self._vocabulary
                self.count(tensor, "logits" if is_logits else "activations")
        if self._live.total() > self.peak.total():
            self.peak = self._live.copy()
        return result


class _Dequantizing(torch.autograd.Function):  # type: ignore[misc]
    """As in bitsandbytes: the whole weight is made for each product, and nothing is kept."""

    @staticmethod
    def forward(context: Any, inputs: Any, shape: tuple[int, int]) -> Any:
        context.shape = shape
        return inputs @ inputs.new_empty(shape).T

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient @ gradient.new_empty(context.shape), None


def _pack(model: Any, quantization: Quantization) -> None:
    """Give each linear layer the size and the habits of a 4-bit one."""
    bits = _BITS_A_WEIGHT[quantization["double_quant"]] if quantization["bits"] == 4 else 8
    compute = _traceable(quantization["compute_dtype"])

    def forward_of(shape: tuple[int, int]) -> Callable[[Any], Any]:
        return lambda inputs: _Dequantizing.apply(inputs.to(compute), shape).to(inputs.dtype)

    head = {*model.get_output_embeddings().modules()}  # peft may have wrapped it
    for module in model.modules():
        is_transposed = isinstance(module, Conv1D)  # GPT-2's
        is_linear = is_transposed or type(module) is torch.nn.Linear
        if is_linear and module not in head and not module.weight.requires_grad:
            rows, columns = module.weight.shape
            packed = torch.empty(int(rows * columns * bits / 8), dtype=torch.uint8)
            module.forward = forward_of((columns, rows) if is_transposed else (rows, columns))
            module.weight = torch.nn.Parameter(packed, requires_grad=False)


def _traceable(dtype: Dtype) -> Any:
    """bf16 has the size of fp16, and is the only half precision in which experts can be traced."""
    return dtype_of("bfloat16" if dtype == "float16" else dtype)


def _build(step: Step) -> Any:
    patches.use_fused_attention()
    job = step["model"]
    attention = "eager" if job["attention"] == "eager" else None
    dtype = _traceable(step["weights"])
    config = read_config(job)
    vars(config).pop("quantization_config", None)  # the job says how it is quantized
    model = build(job, config, dtype=dtype, attn_implementation=attention)
    if is_ours := step["is_lean"]:
        step["is_lean"] = any(shortcuts := find_shortcuts(job))
        take_shortcuts(model, shortcuts)
    with torch.device("meta"):
        model = add_adapter(model, job).train()
    if is_ours:
        patches.save_activations(model, job)
        patches.keep_adapter_in_float32(model)
    return model


def _make_fake(model: Any) -> None:
    twins: dict[Any, Any] = {}  # tied weights stay one tensor
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and tensor not in twins:
                    twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                    is_parameter = isinstance(tensor, torch.nn.Parameter)
                    twins[tensor] = (
                        torch.nn.Parameter(twin, tensor.requires_grad) if is_parameter else twin
                    )
                table[name] = twins.get(tensor)


def _optimizer_bytes(name: str, parameter: Any) -> float:
    """Its state for one weight. torch's optimizers keep that in the weight's own dtype."""
    moments = 2 if "adam" in name else 0 if name in ("sgd", "adafactor") else 1
    stated = re.search(r"(4|8|32)bit", name)
    return moments * (int(stated[1]) / 8 if stated else int(parameter.element_size()))


def _largest_unit(model: Any) -> int:
    layers = (m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    units = (model.get_input_embeddings(), *(unit for layer in layers for unit in layer))
    return max(sum(parameter.numel() for parameter in unit.parameters()) for unit in units)


def _gathered_bytes(model: Any, activations: int) -> int:
    """The head, the layer that runs, the next, and the buffer that the next arrives in.

    Before there are activations, the head and the embedding each have such a buffer.
    """

    def size(module: Any) -> int:
        return sum(weight.numel() * weight.element_size() for weight in module.parameters())

    stacks = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    largest = max((size(layer) for stack in stacks for layer in stack), default=0)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = {*embedding.parameters()} & {*head.parameters()}
    at_start = 2 * (size(head) + (largest if is_tied else size(embedding)))
    return max(size(head) + 3 * largest, at_start - activations)


def predict(step: Step, model: Any) -> Trace:
    job, largest_unit = step["model"], _largest_unit(model)
    trained_part, gradient_part = (
        ("adapter", "adapter") if job["lora"] else ("weights", "gradients")
    )
    with FakeTensorMode(allow_non_fake_inputs=True):
        _make_fake(model)
        if job["quantization"]:
            _pack(model, job["quantization"])
            for module in model.modules() if job["precision"] != "float32" else ():
                if isinstance(module, LoraLayer):  # as peft's own 4-bit layers do
                    patches.leave_cast_to_autocast(module)
        live = _LiveStorage(model.config.get_text_config().vocab_size)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        for parameter in trained if step["accumulates"] else ():
            parameter.grad = torch.empty_like(parameter)  # from the step's earlier batches
            live.count(parameter.grad, gradient_part)
        for tensor in (*model.parameters(), *model.buffers()):
            live.count(tensor, trained_part if tensor.requires_grad else "weights")
        with live:
            _step(model, step)
    gc.collect()
    optimizer = sum(p.numel() * _optimizer_bytes(step["optimizer"], p) for p in trained)
    parts = {"optimizer": int(optimizer), **live.peak}
    names = ("weights", gradient_part, "optimizer", "activations", "logits")
    return {
        "parts": {name: parts.get(name, 0) for name in names},
        "trained": sum(parameter.numel() for parameter in trained),
        "largest_unit": largest_unit,
        "gathered": _gathered_bytes(model, live.peak["activations"] + live.peak["logits"]),
        "obstacle": None,
    }


def _step(model: Any, step: Step) -> None:
    loss = _loss(model, step)
    if step["reference_pass"]:
        with torch.no_grad():
            _loss(model, step)
    loss.backward()


def _loss(model: Any, step: Step) -> Any:
    ids = torch.zeros((step["batch_size"], step["length"]), dtype=torch.long)
    precision, mask = step["model"]["precision"], torch.ones_like(ids)
    mixed = precision != "float32"
    with torch.autocast("cpu", _traceable(precision) if mixed else None, enabled=mixed):
        if step["is_lean"]:
            return model(input_ids=ids, attention_mask=mask, labels=ids, is_full=True).loss
        if not step["holds_logits"]:
            kept = max(_TOKENS_A_CHUNK // len(ids), 1)
            chunk = model(input_ids=ids, attention_mask=mask, logits_to_keep=kept).logits
            return chunk.float().log_softmax(-1).mean()
        outputs = model(input_ids=ids, attention_mask=mask, labels=ids)
    return (convert_to_fp32(outputs) if mixed else outputs)["loss"]  # as accelerate does


@MEMORY_TRACE.handler
def handle(request: TraceRequest) -> Iterator[Trace | Stage]:
    transformers.logging.set_verbosity_error()
    for step in request["steps"]:
        yield Stage("building the model")
        model = _build(step)
        yield Stage("a training step of the full model")
        try:
            trace = predict(step, model)
        except Exception as error:  # whether real tensors fail too is for the rehearsal to say
            yield {
                "parts": {},
                "trained": 0,
                "largest_unit": 0,
                "gathered": 0,
                "obstacle": explain(error),
            }
            return
        yield trace
        if sum(trace["parts"].values()) <= request["budget"]:
            return
