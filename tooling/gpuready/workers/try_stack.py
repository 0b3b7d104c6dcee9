"""Import the training stack and use it, since packages can import and still not work together."""

from __future__ import annotations

import importlib
from collections.abc import Iterator

from gpuready.workers.messages.proofs import NF4_STAGE, STACK_TRIAL, StackRequest
from gpuready.workers.protocol import Stage


@STACK_TRIAL.handler
def handle(request: StackRequest) -> Iterator[bool | Stage]:
    for name in request["packages"]:
        yield Stage(f"importing {name}")
        importlib.import_module(name)
    if "trl" in request["packages"]:
        yield Stage("importing trl's SFTTrainer")
        importlib.import_module("trl").SFTTrainer  # noqa: B018  # trl imports it on first use
    if "peft" in request["packages"]:
        yield Stage("a LoRA step on a tiny model")
        _lora_step(request["device"])
    if request["nf4"]:
        yield Stage(NF4_STAGE)
        _nf4(request["device"])
    yield True


def _lora_step(device: str) -> None:
    import peft
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    )
    tokens = torch.arange(16, device=device)[None]
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    if not torch.isfinite(loss):
        raise ValueError("the loss is not finite")


def _nf4(device: str) -> None:
    from gpuready.workers import numerics

    numerics.nf4(numerics.devices(device)[0])
