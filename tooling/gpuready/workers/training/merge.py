"""Fold an adapter into its base model, and prove on what was saved that nothing changed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import peft
import torch
import transformers

from gpuready.workers.messages.export import MERGE, Merged, MergeRequest


def _logits(model: Any, ids: list[int]) -> Any:
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([ids])).logits.float()


@MERGE.handler
def handle(request: MergeRequest) -> Iterator[Merged]:
    transformers.logging.set_verbosity_error()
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
    yield {"error_share": float((merged - expected).norm() / expected.norm())}
