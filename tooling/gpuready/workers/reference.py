"""The oracle for the engine: logits from transformers, in float32 on the CPU.

For a quantized file the weights are first rounded as that format rounds them. What then remains
is the engine's own error, so the limits can be tight and need not depend on how well a given model
takes quantization. The rounding here shares no code with the converter, which it so checks too.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gpuready.workers.messages.reference import REFERENCE, ReferenceJob

_BLOCK = 32


@REFERENCE.handler
def handle(jobs: list[ReferenceJob]) -> Iterator[list[int]]:
    import numpy
    import torch

    with torch.no_grad():
        for job in jobs:
            model = _load(job)
            ids = list(job["ids"])
            for _ in range(job.get("greedy", 0)):
                ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
            if "out" in job:
                logits = [model(torch.tensor([ids])).logits[0]]
                for row in job.get("rows", ()):
                    kept = torch.arange((len(row) - 1) % job["every"], len(row), job["every"])
                    found = model(torch.tensor([row]), logits_to_keep=kept).logits[0]
                    logits.append(found if len(found) == len(kept) else found[kept])
                with open(job["out"], "wb") as file:
                    numpy.save(file, torch.cat(logits).numpy())
            del model
            yield ids[len(job["ids"]) :]


def _load(job: ReferenceJob) -> Any:
    import torch
    import transformers

    quant, routers = job.get("quant", "f32"), job.get("routers", [])
    # Eager attention is the plainest, but its memory grows with the square of a long row.
    attention = None if "rows" in job else "eager"
    # Older releases know this keyword only by its former name.
    keyword = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(
        str(job["folder"]),
        attn_implementation=attention,
        output_loading_info=True,
        **{keyword: torch.float32},
    )
    if notes["missing_keys"]:
        raise ValueError(f"the weights lack {sorted(notes['missing_keys'])[0]}")
    for name, weight in model.named_parameters():
        if quant != "f32" and weight.ndim > 1 and not name.endswith(tuple(routers)):
            is_head = quant == "q4_0" and ".layers." not in name
            # The converter transposes part of this one, which would change its blocks.
            is_per_head = quant.startswith("q") and name.endswith("kv_b_proj.weight")
            weight.data = _rounded(
                weight.data, "q8_0" if is_head else "f16" if is_per_head else quant
            )
    return model.eval()


def _rounded(weight: Any, quant: str) -> Any:
    import torch

    if quant == "bf16":
        return weight.bfloat16().float()
    if quant == "f16" or weight.shape[-1] % _BLOCK:
        return weight.half().float()
    blocks = weight.reshape(-1, _BLOCK)
    extreme = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    scale = extreme.abs() / 127 if quant == "q8_0" else extreme / -8
    steps = blocks * torch.where(scale == 0, 0, 1 / scale)
    if quant == "q8_0":
        steps = steps.sign() * (steps.abs() + 0.5).floor()
    else:
        steps = (steps + 8.5).floor().clamp(0, 15) - 8
    return (steps * scale.half().float()).reshape(weight.shape)
