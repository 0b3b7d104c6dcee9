"""A plan, as the requests that the training workers take."""

from __future__ import annotations

from dataclasses import replace

from gpuready.model.consistency import is_bnb_4bit
from gpuready.model.files import ModelFiles
from gpuready.plan import run_plan as plans
from gpuready.plan.precision import loaded_dtype, saved_bits
from gpuready.plan.run_plan import RunPlan
from gpuready.workers.messages.memory import Step
from gpuready.workers.messages.training import Dtype, Lora, ModelJob, Quantization

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def model_job(plan: RunPlan, model: ModelFiles, device: str) -> ModelJob:
    """A CPU that stands in for the plan's GPUs has neither their precision nor their kernels."""
    quantization, attention, on_gpu = plan.quantization, plan.attention.value, device == "cuda"
    if is_bnb_4bit(model.config):  # how it was quantized is settled
        saved = model.config["quantization_config"]
        quantization = replace(
            quantization,
            quant_type=saved.get("bnb_4bit_quant_type", "fp4"),
            double_quant=bool(saved.get("bnb_4bit_use_double_quant")),
        )
    return {
        "name": plan.base_model.value,
        "folder": str(model.folder),
        "trust_remote_code": plan.trust_remote_code.value,
        "device": device,
        "precision": plan.precision.value if on_gpu else "float32",
        "attention": attention if on_gpu or attention == "eager" else None,
        "quantization": {
            "bits": quantization.bits.value,
            "quant_type": quantization.quant_type,
            "double_quant": quantization.double_quant,
            "compute_dtype": quantization.compute_dtype.value if on_gpu else "float32",
        }
        if quantization.bits.value
        else None,
        "lora": _lora(plan.lora, model) if plan.lora else None,
        "gradient_checkpointing": plan.gradient_checkpointing.value,
    }


def _lora(lora: plans.Lora, model: ModelFiles) -> Lora:
    targets, token_ids = lora.targets.value, []
    if lora.special_tokens:
        from gpuready.model.tokenizer import Tokenizer

        token_ids = Tokenizer(model.folder, special_tokens=lora.special_tokens).trained_ids
    return {
        "r": lora.rank.value,
        "alpha": lora.alpha.value,
        "dropout": lora.dropout.value,
        "bias": lora.bias,
        "targets": targets if isinstance(targets, str) else list(targets),
        "target_parameters": list(lora.target_parameters),
        "modules_to_save": list(lora.modules_to_save.value if lora.modules_to_save else ()),
        "token_ids": token_ids,
    }


def has_experts(model: ModelFiles) -> bool:
    return any(model.config.get(key) for key in _EXPERT_COUNTS)


def tuned_job(plan: RunPlan, model: ModelFiles) -> ModelJob:
    """On the plan's own device, with what its trainer decides once it has seen the model."""
    job = model_job(plan, model, "cuda" if plan.gpus else "cpu")
    if model.config.get("model_type") in plan.eager_families:
        job["attention"] = "eager"
    if job["lora"] and plan.lora and not plan.lora.drops_out_experts and has_experts(model):
        job["lora"]["dropout"] = 0
    if not job["quantization"] and (bits := saved_bits(model.config)):
        job["quantization"] = Quantization(
            bits=bits, quant_type="nf4", double_quant=True, compute_dtype=job["precision"]
        )
    return job


def traced_step(plan: RunPlan, model: ModelFiles, length: int) -> Step:
    job, weights = tuned_job(plan, model), loaded_dtype(plan, model.config)
    job["precision"] = _as_traced(job["precision"] if plan.autocasts else "float32")
    if quantization := job["quantization"]:
        quantization["compute_dtype"] = _as_traced(quantization["compute_dtype"])
    trains_in_float32 = plan.trains_in_float32 and not plan.sharding  # which has master weights
    return {
        "model": job,
        "length": length,
        "weights": _as_traced(weights),
        "trains_in_float32": trains_in_float32 or plan.is_lean,
        "trained_names": None if plan.trained_names is None else list(plan.trained_names),
        "upcasts": plan.upcasts if quantization or plan.upcasts != "experts" else None,
        "quantizes_experts": plan.quantizes_experts,
        "is_lean": plan.is_lean,
        "every_layer": False,
    }


def _as_traced(dtype: Dtype) -> Dtype:
    """bf16 has the size of fp16, and a CPU has every operation in it."""
    return "bfloat16" if dtype == "float16" else dtype
