"""A LLaMA-Factory config as a plan, with its defaults."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuready.model.layers import ALL_LINEAR
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import (
    Edits,
    Evaluation,
    Lora,
    Method,
    Need,
    Quantization,
    Resuming,
    RunPlan,
    Saving,
    Setting,
    Sharding,
)
from gpuready.trainers import arguments, needs, side_files
from gpuready.trainers.config_file import Amount, ConfigFile, Count
from gpuready.workers.messages.training import Dtype

_STAGES: dict[str, Method] = {
    "pt": "pretrain", "sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto",
}  # fmt: skip
_PREFERENCE_LOSSES: dict[str, Method] = {"orpo": "orpo", "simpo": "other"}
_ATTENTION = {
    "disabled": "eager", "sdpa": "sdpa", "fa2": "flash_attention_2", "fa3": "flash_attention_3",
}  # fmt: skip
# It has a shorter list of its own.
_LIGER_FAMILIES = (
    "gemma", "gemma2", "gemma3", "gemma3_text", "glm", "glm4", "glm4v", "gpt_oss", "granite",
    "llama", "llava", "mistral", "mixtral", "mllama", "olmo2", "paligemma", "phi3", "qwen2",
    "qwen2_5_vl", "qwen2_vl", "qwen3", "qwen3_5", "qwen3_moe", "qwen3_next",
)  # fmt: skip
_SWITCHES = {
    "use_unsloth": "unsloth", "enable_liger_kernel": "liger-kernel", "use_galore": "galore-torch",
    "use_apollo": "apollo-torch", "use_badam": "badam", "use_adam_mini": "adam-mini",
    "use_swanlab": "swanlab", "plot_loss": "matplotlib", "mixture_of_depths": "mixture-of-depth",
    "use_kt": "kt-kernel",
}  # fmt: skip


def is_v1(file: ConfigFile) -> bool:
    """Its second layout, which `USE_V1=1` turns on."""
    return "train_dataset" in file.values


def method(file: ConfigFile) -> Method:
    stage = _STAGES.get(file.get("stage", str, "sft").value, "other")
    return _PREFERENCE_LOSSES.get(str(file["pref_loss"]), stage) if stage == "dpo" else stage


def names(file: ConfigFile, key: str, default: str = "") -> Setting[tuple[str, ...]]:
    """A list, or names with commas."""
    setting = file.get(key, str | tuple[str, ...], default)
    listed = setting.value.split(",") if isinstance(setting.value, str) else setting.value
    return setting.to(tuple(filter(None, map(str.strip, listed))))


def read(
    file: ConfigFile,
    hardware: Hardware,
    kind: Method,
    model_config: Callable[[], dict[str, Any]],
    has_flash_attn: bool,
) -> RunPlan:
    tuning = file.get("finetuning_type", str, "lora")
    pure, precision = file.flag("pure_bf16"), arguments.precision(file, bf16=False)
    precision = pure.to("bfloat16") if pure.value else precision
    attention = file.get("flash_attn", str, "auto")
    disabled = file.flag("disable_gradient_checkpointing")
    bits = file.get("quantization_bit", Count, None)
    is_bnb = file["quantization_method"] in (None, "bnb", "bitsandbytes")
    packs = (
        file["packing"] or file["neat_packing"] or (kind == "pretrain" and file["packing"] is None)
    )
    file.acknowledge("do_train", "gradient_checkpointing")
    has_value_head = file["stage"] in ("rm", "ppo")
    sharding = arguments.sharding(file, fsdp_version=1)
    may_fuse = kind in ("sft", "pretrain")
    eager = {
        "gemma2": attention.value in ("auto", "fa2") and not has_flash_attn,
        **dict.fromkeys(("youtu", "youtu_vl"), attention.value in ("auto", "sdpa")),
    }
    plan = RunPlan(
        trainer="llamafactory",
        config=file.path,
        base_model=file.get("model_name_or_path", str, ""),
        trust_remote_code=file.flag("trust_remote_code"),
        method=kind,
        lora=_lora(file) if tuning.value == "lora" else None,
        other_adapter=tuning if tuning.value not in ("lora", "full") else None,
        quantization=Quantization(
            bits=bits,
            quant_type=file.get("quantization_type", str, "nf4").value,
            double_quant=file.flag("double_quantization", True).value,
            compute_dtype=precision,
            is_bitsandbytes=is_bnb,
        ),
        precision=precision,
        attention=attention.to(_ATTENTION.get(attention.value)),
        gradient_checkpointing=disabled.to(not disabled.value),
        optimizer=file.get("optim", str, "adamw_torch_fused"),
        learning_rate=file.get("learning_rate", Amount, 5e-5),
        max_seq_length=file.get("cutoff_len", Count, 2048),
        batch_size=arguments.batch_size(file),
        gradient_accumulation_steps=file.get("gradient_accumulation_steps", Count, 1),
        schedule=arguments.schedule(file),
        output_dir=arguments.output_dir(file),
        saving=arguments.saving(file),
        resuming=_resuming(file, can_resume=not has_value_head or tuning.value == "lora"),
        data_cache=_tokenized(file),
        pushes=arguments.pushes(file),
        needs_gpu=(*arguments.needs_gpu(file, bf16=False), *([pure] if pure.value else [])),
        hardware=hardware,
        edits=_edits(file, may_fuse),
        weights_dtype="auto",
        trains_in_float32=not pure.value,
        autocasts=not pure.value or file.flag("bf16").value,
        trained_names=_unfrozen(file, model_config()) if tuning.value == "freeze" else None,
        upcasts="norms" if file.flag("upcast_layernorm").value else None,
        chunked_loss=file.flag("enable_liger_kernel").value and may_fuse,
        fused_families=_LIGER_FAMILIES,
        eager_families=tuple(family for family, is_eager in eager.items() if is_eager),
        is_reentrant=file.flag("use_reentrant_gc", True).value,
        offloads_activations=file.flag("use_unsloth_gc").value,
        uses_unsloth=file.flag("use_unsloth").value,
        evaluation=_evaluation(file),
        fills_rows=bool(packs),
        has_reference=kind in ("dpo", "kto"),
        sharding=sharding and replace(sharding, reads_own_save=has_value_head),
        extends_context=bool(file["rope_scaling"]),
        unmodelled=() if is_bnb or not bits.value else (file.setting("quantization_method", True),),
    )
    return replace(plan, needs=tuple(_needs(file, plan)))


def _unfrozen(file: ConfigFile, config: dict[str, Any]) -> tuple[str, ...] | None:
    """None while the model's depth is unknown."""
    if not isinstance(depth := config.get("num_hidden_layers"), int) or file["use_llama_pro"]:
        return None
    count = file.get("freeze_trainable_layers", int, 2).value
    layers = range(max(depth - count, 0), depth) if count > 0 else range(min(-count, depth))
    modules = [
        "" if n == "all" else n for n in names(file, "freeze_trainable_modules", "all").value
    ]
    others = (f"*{name}*" for name in names(file, "freeze_extra_modules").value)
    return (*(f"*.{layer}.{module}*" for layer in layers for module in modules), *others)


def _evaluation(file: ConfigFile) -> Evaluation | None:
    """Liger's loss is fused only in training. The accuracy keeps token ids, from the logits."""
    evaluation, accuracy = (
        arguments.evaluation(file, chunked_loss=False),
        file.flag("compute_accuracy"),
    )
    if evaluation and accuracy.value:
        return replace(evaluation, keeps_logits=accuracy, kept_bytes_a_token=8)
    return evaluation


def _resuming(file: ConfigFile, can_resume: bool) -> Resuming:
    output = arguments.output_dir(file)
    refusal = None if can_resume else "at this stage LLaMA-Factory resumes only LoRA"
    by = output.to(not file["overwrite_output_dir"])
    return arguments.resuming(file, output.value, by, refusal)


def _tokenized(file: ConfigFile) -> Setting[Path] | None:
    path = file.get("tokenized_path", str, "")
    folder = file.resolve(path.value)
    return path.to(folder) if path.value and any(folder.glob("*")) else None


def _lora(file: ConfigFile) -> Lora:
    rank = file.get("lora_rank", Count, 8)
    return Lora(
        rank=rank,
        alpha=file.get("lora_alpha", Amount, 2.0 * rank.value),
        dropout=file.get("lora_dropout", Amount, 0.0),
        targets=_targets(file, "lora_target"),
        modules_to_save=names(file, "additional_target"),
        all_linear="all",
    )


def _targets(file: ConfigFile, key: str) -> Setting[str | tuple[str, ...]]:
    targets = names(file, key, "all")
    return targets.to(ALL_LINEAR) if targets.value == ("all",) else targets


def _edits(file: ConfigFile, may_fuse: bool) -> Edits:
    impure = " and pure_bf16: false" if file["pure_bf16"] else ""
    return replace(
        arguments.EDITS,
        checkpointing="disable_gradient_checkpointing: false",
        four_bit="quantization_bit: 4",
        unquantized="quantization_bit: null",
        float16=f"bf16: false and fp16: true{impure}",
        float32=f"bf16: false and fp16: false{impure}",
        sdpa="flash_attn: sdpa",
        lora="finetuning_type: lora and lora_rank: 16",
        fused_loss="enable_liger_kernel: true" if may_fuse else None,
    )


def _needs(file: ConfigFile, plan: RunPlan) -> Iterator[Need]:
    for need in needs.attention_needs(plan.attention, plan.edits.sdpa):
        yield replace(need, packages=need.packages[:1], is_optional=True)
    yield from needs.shared_needs(file, plan)
    yield from needs.switch_needs(file, _SWITCHES)
    yield from needs.tracker_needs(file)


def read_v1(file: ConfigFile, hardware: Hardware, kind: Method) -> RunPlan:
    """It has a trainer of its own, whose memory and data we do not model."""
    tuning = file.get("peft_config.name", str, "full")
    precision = file.flag("bf16", True)
    batch = file.get("micro_batch_size", Count, 1)
    each_step = batch.value * hardware.world_size
    whole = file.get("global_batch_size", Count, each_step)
    bits = file.get("quant_config.quantization_bit", Count, 4 if file["quant_config"] else None)
    dtype: Setting[Dtype] = precision.to("bfloat16" if precision.value else "float32")
    lora = Lora(
        rank=file.get("peft_config.r", Count, 8),
        alpha=file.get("peft_config.lora_alpha", Amount, 16.0),
        dropout=file.get("peft_config.lora_dropout", Amount, 0.05),
        targets=_targets(file, "peft_config.target_modules"),
    )
    plan = RunPlan(
        trainer="llamafactory",
        config=file.path,
        base_model=file.get("model", str, ""),
        trust_remote_code=file.flag("trust_remote_code"),
        method=kind,
        lora=lora if tuning.value == "lora" else None,
        other_adapter=tuning if tuning.value not in ("lora", "full") else None,
        quantization=Quantization(bits=bits, compute_dtype=dtype),
        precision=dtype,
        attention=file.get("flash_attn", str, None),
        gradient_checkpointing=file.flag("enable_activation_checkpointing", True),
        optimizer=file.get("optim_config.name", str, "adamw_torch"),
        learning_rate=file.get("learning_rate", Amount, 1e-4),
        max_seq_length=file.get("cutoff_len", Count, 2048),
        batch_size=batch,
        gradient_accumulation_steps=whole.to(math.ceil(whole.value / each_step)),
        schedule=arguments.schedule(file),
        output_dir=arguments.output_dir(file),
        saving=Saving(
            every=file.get("save_steps", Count, None),
            limit=file.get("save_total_limit", Count, None),
            is_understood=False,
        ),
        hardware=hardware,
        edits=Edits(
            checkpointing="enable_activation_checkpointing: true",
            four_bit="quant_config: {name: bnb, quantization_bit: 4}",
            unquantized="quant_config: null",
            bfloat16="bf16: true",
            float16="bf16: false",
            float32="bf16: false",
            sdpa="flash_attn: sdpa",
        ),
        sharding=_v1_sharding(file),
        unmodelled=(file.setting("train_dataset", True),),
    )
    wanted = (
        *needs.attention_needs(plan.attention, plan.edits.sdpa),
        *needs.shared_needs(file, plan),
    )
    return replace(plan, needs=wanted)


def _v1_sharding(file: ConfigFile) -> Sharding | None:
    if file["dist_config.name"] == "deepspeed":
        return side_files.deepspeed(file, "dist_config.config_file")
    return side_files.fsdp(file.setting("dist_config", None), {}) if file["dist_config"] else None
