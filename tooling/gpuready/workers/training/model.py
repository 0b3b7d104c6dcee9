"""The model of a job: its precision, its quantization and its adapter."""

from __future__ import annotations

import os
from typing import Any

import peft
import torch
import transformers

from gpuready.workers.protocol import Message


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


def load_model(job: Message) -> Any:
    settings, options = job["recipe"]["quantization"], loading_options(job)
    if settings["load_in_4bit"]:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=settings["bnb_4bit_quant_type"],
            bnb_4bit_use_double_quant=settings["bnb_4bit_use_double_quant"],
            bnb_4bit_compute_dtype=dtype_of(job["compute_4bit"]),
        )
    device = "cpu" if job["device"] == "cpu" else int(os.environ.get("LOCAL_RANK", "0"))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job["model_folder"], config=read_config(job), device_map={"": device}, **options
    )
    for module in model.modules():
        # On such a CPU, evaluating would repack the 4-bit weights into a form that cannot train.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    model.name_or_path = model.config.name_or_path = job["recipe"]["model"]["base_model"]
    return model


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
