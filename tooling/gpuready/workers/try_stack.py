"""Import the training stack and use it, since packages can import and still not work together."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator

from gpuready.workers.protocol import Message, explain


def handle(request: Message) -> Iterator[Message]:
    steps: dict[str, Callable[[], object]] = {
        f"importing {name}": lambda name=name: importlib.import_module(name)  # type: ignore[misc]
        for name in request["packages"]
    }
    steps["importing trl's SFTTrainer"] = lambda: importlib.import_module("trl").SFTTrainer
    steps["a LoRA step on a tiny model"] = lambda: _lora_step(request["device"])
    if request["nf4"]:
        steps["a bitsandbytes NF4 layer"] = lambda: _nf4(request["device"])
    for name, step in steps.items():
        yield {"step": name}
        try:
            step()
        except Exception as error:
            yield {"step": name, "error": explain(error)}
            return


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
