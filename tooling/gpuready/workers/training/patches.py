"""Every change that we make to transformers, trl, peft and bitsandbytes.

`setup --python` adopts versions that we never tested, and a patch whose target has gone would do
nothing, silently. So each one first checks that its target is there.
"""

from __future__ import annotations

import importlib
import inspect
from typing import Any

import torch
import transformers

from gpuready.workers.protocol import KnownFault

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


def keep_4bit_weights_trainable(model: Any) -> None:
    """On a CPU with AVX512-BF16, evaluating would repack them into a form that cannot train."""
    import bitsandbytes

    if "packing_format_for_cpu" in inspect.getsource(bitsandbytes.nn.modules):
        for module in model.modules():
            if isinstance(module, bitsandbytes.nn.Linear4bit):
                _require(module, "support_avx512bf16_for_cpu", "bitsandbytes")
                module.support_avx512bf16_for_cpu = False


def leave_casts_to_autocast(model: Any) -> None:
    """As peft's 4-bit LoRA layer does, for a trace that has only stand-ins for such layers."""
    from peft.tuners.lora import LoraLayer

    for module in model.modules():
        if isinstance(module, LoraLayer):
            _require(module, "cast_input_dtype_enabled", "peft")
            module.cast_input_dtype_enabled = False


def keep_adapter_in_float32(model: Any) -> None:
    """trl casts a 4-bit model's adapter to bf16, which fp16's gradient scaler rejects."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


class TrainerHooks:
    """Listed before trl's SFTTrainer among a class's bases, it gives that class these hooks."""

    def __init_subclass__(cls) -> None:
        for name in _TRAINER_METHODS:
            _require(transformers.Trainer, name, "transformers")

    def save_checkpoint(self) -> None:
        raise NotImplementedError

    def load_adapter(self, checkpoint: str) -> None:
        raise NotImplementedError

    def load_training_state(self, checkpoint: str) -> None:
        raise NotImplementedError

    def model_loss(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own. On a GPU trl's runs Triton kernels, which no run on a CPU can test."""
        return transformers.Trainer.compute_loss(self, *args, **kwargs)

    def _save_checkpoint(self, *_: Any, **__: Any) -> None:
        self.save_checkpoint()

    def _load_from_checkpoint(self, checkpoint: str, *_: Any, **__: Any) -> None:
        self.load_adapter(checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint:
            self.load_training_state(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """There is none to load: the seed is derived from the step."""
