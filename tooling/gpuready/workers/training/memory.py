"""Peak tensor memory of a training step, traced on tensors that have shapes and no data."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from accelerate.utils import convert_to_fp32
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpuready.workers.protocol import Message, explain
from gpuready.workers.training.model import (
    add_adapter,
    dtype_of,
    loading_options,
    read_config,
    steady_attention,
)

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


def _pack(model: Any, job: Message) -> None:
    """Give each linear layer the size and the habits of a 4-bit one."""
    bits = _BITS_A_WEIGHT[job["recipe"]["quantization"]["bnb_4bit_use_double_quant"]]
    compute, head = dtype_of(job["compute_4bit"]), model.get_output_embeddings()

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
        if hasattr(module, "cast_input_dtype_enabled"):  # peft's 4-bit layer leaves it to autocast
            module.cast_input_dtype_enabled = job["precision"] == "float32"


def _build(job: Message) -> Any:
    steady_attention()
    options = loading_options(job) | (
        {} if job["attention"] == "eager" else {"attn_implementation": None}
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(read_config(job), **options)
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


def predict(job: Message, length: int) -> dict[str, int]:
    # The same size, and the only half precision in which experts can be traced.
    job = job | {key: "bfloat16" for key in ("precision", "compute_4bit") if job[key] == "float16"}
    training, model = job["recipe"]["training"], _build(job)
    with FakeTensorMode(allow_non_fake_inputs=True):
        _make_fake(model)
        if job["recipe"]["quantization"]["load_in_4bit"]:
            _pack(model, job)
        live = _LiveStorage(model.config.get_text_config().vocab_size)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        for parameter in trained if training["gradient_accumulation_steps"] > 1 else ():
            parameter.grad = torch.empty_like(parameter)  # from the step's earlier batches
            live.count(parameter.grad, "adapter")
        for tensor in (*model.parameters(), *model.buffers()):
            live.count(tensor, "adapter" if tensor.requires_grad else "weights")
        with live:
            _step(model, job, (training["per_device_train_batch_size"], length))
    gc.collect()
    optimizer = sum(parameter.numel() for parameter in trained) * _optimizer_bytes(
        training["optim"]
    )
    parts = {"optimizer": optimizer, **live.peak}
    return {
        name: parts.get(name, 0)
        for name in ("weights", "adapter", "optimizer", "activations", "logits")
    }


def _step(model: Any, job: Message, shape: tuple[int, int]) -> None:
    ids = torch.zeros(shape, dtype=torch.long)
    mixed = job["precision"] != "float32"
    with torch.autocast("cpu", dtype_of(job["precision"]) if mixed else None, enabled=mixed):
        outputs = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids)
    loss = (convert_to_fp32(outputs) if mixed else outputs)["loss"]  # as accelerate does
    del outputs
    loss.backward()


def handle(request: Message) -> Iterator[Message]:
    """Trace the job with each set of changes in turn, until one needs no more than `budget`."""
    transformers.logging.set_verbosity_error()
    for job in request["jobs"]:
        try:
            parts = predict(job, request["length"])
        except Exception as error:
            yield {"error": explain(error)}
            return
        yield {"parts": parts}
        if sum(parts.values()) <= request["budget"]:
            return
