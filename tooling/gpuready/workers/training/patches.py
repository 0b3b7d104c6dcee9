"""Every change that we make to transformers, trl, peft and bitsandbytes.

`setup --python` adopts versions that we never tested, and a patch whose target has gone would do
nothing, silently. So each one first checks that its target is there.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch.utils.checkpoint import checkpoint

from gpuready.workers.messages.training import ModelJob
from gpuready.workers.protocol import KnownFault
from gpuready.workers.training.dropout import project_with_dropout

# The private methods of transformers' Trainer that ours replaces, so that nothing is pickled.
_TRAINER_METHODS = (
    "_save_checkpoint", "_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_rng_state",
)  # fmt: skip


def _require(owner: Any, name: str, package: str) -> None:
    if not hasattr(owner, name):
        version = importlib.import_module(package).__version__
        message = f"{package} {version} has no {name}, which gpuready must replace"
        raise KnownFault("stack.incompatible", message)


def use_fused_attention() -> None:
    """Keep SDPA on kernels whose memory and speed do not depend on the batch."""
    from transformers.integrations import sdpa_attention

    # For a batch without padding, transformers asks torch for grouped-query attention. Before
    # Ampere, and in float32, only the math kernel has that, and its memory is quadratic.
    if "enable_gqa" in inspect.getsource(sdpa_attention):
        _require(sdpa_attention, "use_gqa_in_sdpa", "transformers")
        sdpa_attention.use_gqa_in_sdpa = lambda *_, **__: False
    # cuDNN builds a plan for each new length, and nearly every batch has one.
    torch.backends.cuda.enable_cudnn_sdp(False)


def replace_attention(model: Any, function: Callable[..., Any]) -> None:
    """`function` gets the name of the kernel that it replaces. transformers makes it no mask."""
    config = model.config.get_text_config()
    _require(config, "_attn_implementation", "transformers")
    name = f"gpuready_{config._attn_implementation}"
    replacement = functools.partial(function, config._attn_implementation)
    transformers.AttentionInterface.register(name, replacement)
    config._attn_implementation = name


def keep_4bit_weights_trainable(model: Any) -> None:
    """On a CPU with AVX512-BF16, evaluating would repack them into a form that cannot train."""
    import bitsandbytes

    if "packing_format_for_cpu" in inspect.getsource(bitsandbytes.nn.modules):
        for module in model.modules():
            if isinstance(module, bitsandbytes.nn.Linear4bit):
                _require(module, "support_avx512bf16_for_cpu", "bitsandbytes")
                module.support_avx512bf16_for_cpu = False


def save_activations(model: Any, job: ModelJob) -> None:
    """For a model with its adapter. No product of weights is computed more often for it."""
    from peft.tuners.lora import LoraLayer

    for module in list(model.modules()):
        if isinstance(module, LoraLayer):
            if job["precision"] != "float32":
                leave_cast_to_autocast(module)
            for name, down in module.lora_A.items():
                dropout = module.lora_dropout[name]
                if type(down) is torch.nn.Linear and isinstance(dropout, torch.nn.Dropout):
                    module.lora_dropout[name] = torch.nn.Identity()
                    down.forward = functools.partial(project_with_dropout, down, dropout.p)
        elif job["gradient_checkpointing"] and type(module).__name__.endswith("RMSNorm"):
            # Its float32 copies are much of a layer's peak, and cost little to make again.
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)


def leave_cast_to_autocast(layer: Any) -> None:
    """peft copies a layer's input into the adapter's float32, which autocast then undoes."""
    _require(layer, "cast_input_dtype_enabled", "peft")
    layer.cast_input_dtype_enabled = False


@contextlib.contextmanager
def without_allocator_warmup() -> Iterator[None]:
    """transformers reserves room for the whole model as it loads, and a rank keeps only a part."""
    from transformers import modeling_utils

    _require(modeling_utils, "caching_allocator_warmup", "transformers")
    with mock.patch.object(modeling_utils, "caching_allocator_warmup"):
        yield


def keep_out_of_ddp(model: Any) -> None:
    """accelerate would wrap a sharded model too. It leaves alone one that it has prepared."""
    import accelerate

    if "_is_accelerate_prepared" not in inspect.getsource(accelerate.Accelerator.prepare_model):
        _require(accelerate.Accelerator, "_is_accelerate_prepared", "accelerate")
    model._is_accelerate_prepared = True


def keep_adapter_in_float32(model: Any) -> None:
    """trl casts a 4-bit model's adapter to bf16, and peft leaves whole modules and biases so."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def page_again(optimizer: Any) -> None:
    """bitsandbytes loads a paged optimizer's state into plain GPU memory, where it may not fit."""
    if getattr(optimizer, "is_paged", False):
        _require(optimizer, "get_state_buffer", "bitsandbytes")
        for weight, state in optimizer.state.items():
            for name in state.keys() & {"state1", "state2"}:
                loaded = state[name].cpu()
                state[name] = optimizer.get_state_buffer(weight, loaded.dtype).copy_(loaded)


class TrainerHooks:
    """Listed before trl's SFTTrainer among a class's bases, it gives that class these hooks."""

    def __init_subclass__(cls) -> None:
        for name in _TRAINER_METHODS:
            _require(transformers.Trainer, name, "transformers")

    def save_checkpoint(self) -> None:
        raise NotImplementedError

    def load_training_state(self, checkpoint: str) -> None:
        raise NotImplementedError

    def model_loss(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own. On a GPU trl's runs Triton kernels, which no run on a CPU can test."""
        return transformers.Trainer.compute_loss(self, *args, **kwargs)

    def _save_checkpoint(self, *_: Any, **__: Any) -> None:
        self.save_checkpoint()

    def _load_from_checkpoint(self, checkpoint: str, *_: Any, **__: Any) -> None:
        """`make_trainer` has, through the CPU. peft would have every rank load it onto GPU 0."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint:
            self.load_training_state(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """There is none to load: the seed is derived from the step."""
