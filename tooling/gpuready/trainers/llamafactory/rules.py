"""Settings that LLaMA-Factory refuses as it starts."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from gpuready.base.commands import short_path
from gpuready.base.process import Command
from gpuready.findings import Finding, failed, passed, warned
from gpuready.plan.run_plan import RunPlan
from gpuready.trainers import arguments
from gpuready.trainers.config_file import ConfigFile

_EXCLUSIVE = (
    ("pissa_init", "quantization_bit"), ("resize_vocab", "quantization_bit"),
    ("fp8", "quantization_bit"), ("use_galore", "deepspeed"), ("use_apollo", "deepspeed"),
    ("use_galore", "use_apollo"), ("compute_accuracy", "predict_with_generate"),
)  # fmt: skip
_ONLY_FOR_SFT = ("predict_with_generate", "neat_packing", "train_on_prompt", "mask_history")
_ONLY_FOR_LORA = (
    "loraplus_lr_ratio",
    "use_rslora",
    "use_dora",
    "pissa_init",
    "adapter_name_or_path",
)
_NOT_FOR_LORA = ("use_galore", "use_apollo", "use_badam")
_NOT_FOR_ZERO3 = ("predict_with_generate", "pissa_init", "pure_bf16", "use_unsloth", "use_kt")
_RESULTS = ("adapter_model.safetensors", "model.safetensors", "model.safetensors.index.json")


def is_enabled(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "y")


def faults(file: ConfigFile, plan: RunPlan) -> Iterator[Finding]:
    # Not through `file[key]`: to know that two keys clash is not to know what each does.
    written = file.values.get
    for one, other in _EXCLUSIVE:
        if written(one) and written(other):
            yield file.fault(one, f"{one} and {other} cannot both be set", f"remove {one}")
    stage, tuning = written("stage") or "sft", written("finetuning_type") or "lora"
    refused = {
        f"stage: {stage}": _ONLY_FOR_SFT if stage != "sft" else (),
        f"finetuning_type: {tuning}": _NOT_FOR_LORA if tuning == "lora" else _ONLY_FOR_LORA,
        "ZeRO-3": _NOT_FOR_ZERO3 if _is_zero3(plan) else (),
    }
    for reason, keys in refused.items():
        for key in filter(written, keys):
            yield file.fault(key, f"{key} does not work with {reason}", f"remove {key}")
    if written("quantization_bit") and tuning not in ("lora", "oft"):
        detail = f"quantized weights cannot be trained, and finetuning_type is {tuning}"
        yield file.fault("quantization_bit", detail, "set finetuning_type: lora")
    if written("streaming") and not plan.schedule.max_steps.value:
        yield file.fault("streaming", "a stream has no length", "add max_steps")
    if stage == "ppo" and not written("reward_model"):
        yield file.fault("stage", "PPO needs a reward model", "add reward_model")
    if stage == "ppo" and plan.resuming and (named := plan.resuming.checkpoint).value:
        fix = "name another output_dir, and no resume_from_checkpoint"
        yield failed("run.cannot-resume", "LLaMA-Factory cannot resume PPO", fix, named.where)
    yield from arguments.faults(file, plan)
    if not plan.hardware.is_elsewhere:
        yield from _launch_faults(file, plan)


def _is_zero3(plan: RunPlan) -> bool:
    sharding = plan.sharding
    return bool(sharding and sharding.library.value == "deepspeed" and sharding.stage == 3)


def _launch_faults(file: ConfigFile, plan: RunPlan) -> Iterator[Finding]:
    if file["deepspeed"] and len(plan.gpus) < 2 and not is_enabled("FORCE_TORCHRUN"):
        detail = "DeepSpeed needs torchrun, which LLaMA-Factory starts only for several GPUs"
        yield file.fault("deepspeed", detail, Command("export FORCE_TORCHRUN=1"))


def judge_output(file: ConfigFile, plan: RunPlan) -> Finding | None:
    folder = plan.output_dir.value
    if file["overwrite_output_dir"] or file["resume_from_checkpoint"]:
        return None
    if plan.resuming and plan.resuming.refusal:
        return None
    if plan.resuming and plan.resuming.checkpoint.value:
        if not plan.resuming.checkpoint.is_default:
            return None
        detail = f"{short_path(folder)} has a checkpoint, from which the run will resume"
        fix = "for a new run, name another output_dir"
        return warned("config.bad-value", detail, fix, plan.output_dir.where)
    if any(os.path.isfile(folder / name) for name in _RESULTS):
        detail = f"{short_path(folder)} holds a trained model already"
        return file.fault("output_dir", detail, "name another output_dir")
    return passed(f"results go to {short_path(folder)}")


def quantized_model_faults(
    file: ConfigFile, plan: RunPlan, config: Mapping[str, Any]
) -> Iterator[Finding]:
    """For a model that was saved quantized. It expands MXFP4 and FP8 ones on loading."""
    method = (config.get("quantization_config") or {}).get("quant_method")
    if method in (None, "mxfp4", "fp8"):
        return
    fix = "name the model that is not quantized"
    if plan.sharding and (_is_zero3(plan) or plan.sharding.library.value == "fsdp"):
        detail = f"the model is quantized already ({method}), and such weights cannot be sharded"
        yield file.fault(plan.sharding.library.key, detail, f"{fix}, or use ZeRO-2")
    elif file["finetuning_type"] in ("full", "freeze"):
        detail = f"the model is quantized already ({method}), and such weights cannot be trained"
        yield file.fault("finetuning_type", detail, f"{fix}, or set finetuning_type: lora")
