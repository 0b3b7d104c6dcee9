"""Peak tensor memory of a training step, traced on tensors that have shapes and no data."""

from __future__ import annotations

import copy
import gc
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import convert_to_fp32
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpuready.workers.messages.training import (
    MEMORY_TRACE,
    Dtype,
    ModelJob,
    Quantization,
    Step,
    Trace,
    TraceRequest,
)
from gpuready.workers.protocol import Stage, explain
from gpuready.workers.training import patches
from gpuready.workers.training.adapter import add_adapter
from gpuready.workers.training.model import build, dtype_of, read_config
from gpuready.workers.training.rehearse import save_small_copy

_NEEDS_REAL_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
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
    bits = _BITS_A_WEIGHT[quantization["double_quant"]]
    compute, head = _traceable(quantization["compute_dtype"]), model.get_output_embeddings()

    def forward_of(shape: tuple[int, int]) -> Callable[[Any], Any]:
        return lambda inputs: _Dequantizing.apply(inputs.to(compute), shape).to(inputs.dtype)

    for module in model.modules():
        if (
            type(module) is torch.nn.Linear
            and module is not head
            and not module.weight.requires_grad
        ):
            packed = torch.empty(int(module.weight.numel() * bits / 8), dtype=torch.uint8)
            module.forward = forward_of(tuple(module.weight.shape))
            module.weight = torch.nn.Parameter(packed, requires_grad=False)


def _traceable(dtype: Dtype) -> Any:
    """bf16 has the size of fp16, and is the only half precision in which experts can be traced."""
    return dtype_of("bfloat16" if dtype == "float16" else dtype)


def _build(job: ModelJob) -> Any:
    patches.use_fused_attention()
    attention = "eager" if job["attention"] == "eager" else None
    dtype = _traceable(job["precision"])
    model = build(job, read_config(job), dtype=dtype, attn_implementation=attention)
    with torch.device("meta"):
        return add_adapter(model, job).train()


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


def _optimizer_bytes(name: str) -> int:
    """For each trained parameter."""
    moments = 2 if "adamw" in name else 0 if name in ("sgd", "adafactor") else 1
    return moments * (1 if "8bit" in name else 4)


def predict(step: Step, model: Any) -> dict[str, int]:
    job = step["model"]
    with FakeTensorMode(allow_non_fake_inputs=True):
        _make_fake(model)
        if job["quantization"]:
            _pack(model, job["quantization"])
            if job["precision"] != "float32":
                patches.leave_casts_to_autocast(model)
        live = _LiveStorage(model.config.get_text_config().vocab_size)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        for parameter in trained if step["accumulates"] else ():
            parameter.grad = torch.empty_like(parameter)  # from the step's earlier batches
            live.count(parameter.grad, "adapter")
        for tensor in (*model.parameters(), *model.buffers()):
            live.count(tensor, "adapter" if tensor.requires_grad else "weights")
        with live:
            _step(model, job, (step["batch_size"], step["length"]))
    gc.collect()
    optimizer = sum(parameter.numel() for parameter in trained) * _optimizer_bytes(
        step["optimizer"]
    )
    parts = {"optimizer": optimizer, **live.peak}
    return {
        name: parts.get(name, 0)
        for name in ("weights", "adapter", "optimizer", "activations", "logits")
    }


def _step(model: Any, job: ModelJob, shape: tuple[int, int]) -> None:
    ids = torch.zeros(shape, dtype=torch.long)
    mixed = job["precision"] != "float32"
    with torch.autocast("cpu", _traceable(job["precision"]) if mixed else None, enabled=mixed):
        outputs = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids)
    loss = (convert_to_fp32(outputs) if mixed else outputs)["loss"]  # as accelerate does
    del outputs
    loss.backward()


@MEMORY_TRACE.handler
def handle(request: TraceRequest) -> Iterator[Trace | Stage]:
    transformers.logging.set_verbosity_error()
    for step in request["steps"]:
        yield Stage("building the model")
        model = _build(step["model"])
        yield Stage("a training step of the full model")
        try:
            parts = predict(step, model)
        except Exception as error:
            if not isinstance(error, _NEEDS_REAL_VALUES) and not _only_the_trace_fails(step):
                raise
            yield {"parts": {}, "obstacle": explain(error)}
            return
        yield {"parts": parts, "obstacle": None}
        if sum(parts.values()) <= request["budget"]:
            return


def _only_the_trace_fails(step: Step) -> bool:
    """A control: a small copy runs on real tensors, so if its trace fails too, tracing is why."""
    small = copy.deepcopy(step)
    with tempfile.TemporaryDirectory() as scratch:
        list(save_small_copy(small["model"], {}, Path(scratch)))
        if small == step:  # no copy runs either
            return False
        try:
            predict(small, _build(small["model"]))
        except Exception:
            return True
    return False
