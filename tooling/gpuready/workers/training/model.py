"""The model of a job: its precision, its quantization and its adapter."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import peft
import torch
import transformers
from transformers.integrations import sdpa_attention

from gpuready.workers.protocol import Message


class IncompleteWeights(Exception):
    """transformers would make up the rest at random, and only log it."""


def dtype_of(name: str) -> Any:
    return getattr(torch, name)


def read_config(job: Message) -> Any:
    trusted = job["recipe"]["model"]["trust_remote_code"]
    config = transformers.AutoConfig.from_pretrained(job["model_folder"], trust_remote_code=trusted)
    config.get_text_config().use_cache = False
    return config


def loading_options(job: Message) -> Message:
    return {
        "dtype": dtype_of(job["precision"]),
        "attn_implementation": job["attention"],
        "trust_remote_code": job["recipe"]["model"]["trust_remote_code"],
    }


def steady_attention() -> None:
    """Keep torch's attention on kernels whose memory and speed do not depend on the batch."""
    # For a batch without padding, transformers asks torch to share the key heads. Before Ampere,
    # and in float32, only the kernel that stores every pair of tokens can do that.
    sdpa_attention.use_gqa_in_sdpa = lambda *_, **__: False
    # cuDNN builds a plan for each new length, and nearly every batch has one.
    torch.backends.cuda.enable_cudnn_sdp(False)


def load_model(job: Message) -> Any:
    steady_attention()
    settings, options = job["recipe"]["quantization"], loading_options(job)
    if settings["load_in_4bit"]:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=settings["bnb_4bit_quant_type"],
            bnb_4bit_use_double_quant=settings["bnb_4bit_use_double_quant"],
            bnb_4bit_compute_dtype=dtype_of(job["compute_4bit"]),
        )
    device = "cpu" if job["device"] == "cpu" else int(os.environ.get("LOCAL_RANK", "0"))
    options |= {"config": read_config(job), "device_map": {"": device}, "output_loading_info": True}
    model, loaded = transformers.AutoModelForCausalLM.from_pretrained(
        job["model_folder"], **options
    )
    if missing := sorted(loaded["missing_keys"]):
        raise IncompleteWeights(f"the model's weights lack {', '.join(missing[:3])}")
    for module in model.modules():
        # On such a CPU, evaluating would repack the 4-bit weights into a form that cannot train.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    model.name_or_path = model.config.name_or_path = job["recipe"]["model"]["base_model"]
    return model


def compare_with_weights(job: Message, stored: Mapping[str, Sequence[int]]) -> None:
    """Raise unless tensors of these shapes can fill the model that config.json describes."""
    trusted = job["recipe"]["model"]["trust_remote_code"]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            read_config(job), trust_remote_code=trusted
        )
    wanted = {name: list(tensor.shape) for name, tensor in model.named_parameters()}
    # transformers renames, joins and transposes some tensors as it loads, so only sizes are sure.
    for name, shape in wanted.items():
        if name in stored and math.prod(stored[name]) != math.prod(shape):
            raise IncompleteWeights(
                f"config.json makes {name} {shape}, and the weights hold {list(stored[name])}"
            )
    needed, held = (sum(map(math.prod, shapes.values())) for shapes in (wanted, stored))
    if held < needed:
        example = next(name for name in reversed(wanted) if name not in stored)
        raise IncompleteWeights(
            f"config.json describes {needed:,} parameters, and the weights hold {held:,};"
            f" they have no {example}"
        )


def add_adapter(model: Any, job: Message) -> Any:
    lora = job["recipe"]["lora"]
    targets = lora["target_modules"]
    config = peft.LoraConfig(
        r=lora["r"],
        lora_alpha=lora["alpha"],
        lora_dropout=lora["dropout"],
        bias=lora["bias"],
        task_type=lora["task_type"],
        target_modules="all-linear" if "all-linear" in targets else targets,
    )
    if job["recipe"]["training"]["gradient_checkpointing"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return peft.get_peft_model(model, config)
