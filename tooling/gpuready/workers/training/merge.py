"""Fold an adapter into its base model, and prove on what was saved that nothing changed."""

from __future__ import annotations

from typing import Any

import peft
import torch
import transformers

from gpuready.workers.protocol import Message, explain


def _logits(model: Any, ids: list[int]) -> Any:
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([ids])).logits.float()


def _merge(request: Message) -> Message:
    options = {
        "dtype": getattr(torch, request["dtype"]),
        "trust_remote_code": request["trust_remote_code"],
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(request["base"], **options)
    tuned = peft.PeftModel.from_pretrained(
        model, request["adapter"], device_map={"": "cpu"}, torch_device="cpu"
    )
    expected = _logits(tuned, request["ids"])
    tuned.merge_and_unload(safe_merge=True).save_pretrained(request["out"])
    del model, tuned
    merged = _logits(
        transformers.AutoModelForCausalLM.from_pretrained(request["out"], **options), request["ids"]
    )
    return {"error_share": float((merged - expected).norm() / expected.norm())}


def handle(request: Message) -> Message:
    transformers.logging.set_verbosity_error()
    try:
        return _merge(request)
    except Exception as error:
        return {"error": explain(error)}
