"""A recipe, resolved against the machine into what the training workers need."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from gpuready.data.scan import Scans
from gpuready.machine.gpu import Gpu
from gpuready.model.files import ModelFiles
from gpuready.model.tokenizer import Tokenizer
from gpuready.recipe.schema import Recipe
from gpuready.workers.protocol import Message

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def precision(recipe: Recipe, gpus: Sequence[Gpu]) -> str:
    """A CPU always computes in float32: with AVX2, bf16 is several times slower."""
    bf16, fp16 = recipe.training.bf16, recipe.training.fp16
    if gpus and (bf16 or fp16):
        return "bfloat16" if bf16 else "float16"
    if gpus and bf16 is None and all((gpu.capability or (0, 0)) >= (8, 0) for gpu in gpus):
        return "bfloat16"
    return "float16" if gpus and fp16 is None else "float32"


def model_job(recipe: Recipe, model: ModelFiles, gpus: Sequence[Gpu]) -> Message:
    """The part that needs no data."""
    chosen, compute = precision(recipe, gpus), recipe.quantization.bnb_4bit_compute_dtype
    attention = recipe.model.attn_implementation
    return {
        "recipe": msgspec.to_builtins(recipe),
        "model_folder": str(model.folder),
        "device": "cuda" if gpus else "cpu",
        "precision": chosen,
        "compute_4bit": compute if gpus and compute != "auto" else chosen,
        "attention": attention if gpus or attention == "eager" else None,
    }


def training_job(
    recipe: Recipe, model: ModelFiles, gpus: Sequence[Gpu], tokenizer: Tokenizer, scans: Scans
) -> Message:
    padding = next(filter(tokenizer.special.get, ("pad_token", "eos_token")), None)
    pad_id = (tokenizer.id_of(padding) if padding else None) or 0
    pad = tokenizer.backend.id_to_token(pad_id)
    return model_job(recipe, model, gpus) | {
        "tokenizer_file": str(model.folder / "tokenizer.json"),
        "special_tokens": {"pad_token": pad, "eos_token": tokenizer.special.get("eos_token", pad)},
        "pad_id": pad_id,
        "has_experts": any(model.config.get(key) for key in _EXPERT_COUNTS),
        "tokens": {"train": str(scans.train.folder)}
        | ({"eval": str(scans.eval.folder)} if scans.eval else {}),
    }
