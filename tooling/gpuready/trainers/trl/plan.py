"""A TRL config as a plan, with TRL's defaults."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from gpuready.model.layers import ALL_LINEAR
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import (
    LIGER_FAMILIES,
    Lora,
    Method,
    Need,
    Quantization,
    RunPlan,
    Setting,
    Sharding,
)
from gpuready.trainers import arguments, generation, needs, side_files
from gpuready.trainers.config_file import Amount, ConfigFile, Count
from gpuready.workers.messages.training import Dtype

# The file does not say, so the first method with one of its own keys is taken.
_SIGNS: dict[Method, tuple[str, ...]] = {
    "grpo": ("num_generations", "reward_funcs", "use_vllm", "reward_model_name_or_path"),
    "kto": ("desirable_weight", "undesirable_weight"),
    "reward": ("center_rewards_coefficient",),
    "dpo": ("beta", "label_smoothing", "precompute_ref_log_probs", "sync_ref_model", "ld_alpha"),
}
_SFT_LOSSES = (None, "nll", "dft", "chunked_nll")
_RATES = {"sft": 2e-5, "reward": 1e-4}


def guess_method(file: ConfigFile) -> Method:
    for method, keys in _SIGNS.items():
        if any(key in file.values for key in keys):
            return method
    return "sft" if file["loss_type"] in _SFT_LOSSES else "dpo"


def read(
    file: ConfigFile,
    hardware: Hardware,
    launcher: side_files.Launcher,
    method: Method,
    fused: bool,
    resumes: bool,
) -> RunPlan:
    """The flags say whether this release computes the loss without the logits, and resumes."""
    refusal = None if resumes else "the command of this release of TRL never resumes"
    weights = _weights(file)
    precision = arguments.precision(file, bf16=True)
    checkpointing = file.flag(
        file.first("gradient_checkpointing", "activation_checkpointing"), True
    )
    by_fsdp = launcher.checkpoints_activations or arguments.fsdp_options(file).get(
        "activation_checkpointing"
    )
    liger = file.flag(file.first("use_liger_kernel", "use_liger")).value
    eight = " and load_in_8bit: false" if file["load_in_8bit"] else ""
    chunked = (fused or liger) and not file["label_smoothing_factor"]
    may_fuse = method == "sft" and not file["label_smoothing_factor"]
    batch, generates = arguments.batch_size(file), None
    if method == "grpo":
        generates = generation.read(file, "", batch.value, hardware.world_size, "colocate")
        file.acknowledge(*(key for key in file.values if key.startswith("vllm_server")))
    compares = method in ("dpo", "kto") and not file["precompute_ref_log_probs"]
    plan = RunPlan(
        trainer="trl",
        config=file.path,
        base_model=file.get("model_name_or_path", str, ""),
        trust_remote_code=file.flag("trust_remote_code"),
        method=method,
        lora=_lora(file) if file.flag("use_peft").value else None,
        quantization=Quantization(
            bits=arguments.bits(file),
            quant_type=file.get("bnb_4bit_quant_type", str, "nf4").value,
            double_quant=file.flag("use_bnb_nested_quant").value,
            compute_dtype=precision if weights.value == "auto" else weights.to(weights.value),
        ),
        precision=precision,
        attention=file.get("attn_implementation", str, None),
        gradient_checkpointing=checkpointing.to(checkpointing.value or bool(by_fsdp)),
        optimizer=file.get("optim", str, "adamw_torch_fused"),
        learning_rate=file.get("learning_rate", Amount, _RATES.get(method, 1e-6)),
        max_seq_length=_length(file, method),
        batch_size=batch,
        gradient_accumulation_steps=file.get("gradient_accumulation_steps", Count, 1),
        schedule=arguments.schedule(file),
        output_dir=arguments.output_dir(file),
        saving=arguments.saving(file),
        resuming=arguments.resuming(file, arguments.output_dir(file).value, refusal=refusal),
        pushes=arguments.pushes(file),
        needs_gpu=arguments.needs_gpu(file, bf16=True),
        hardware=hardware,
        edits=replace(
            arguments.EDITS,
            four_bit=arguments.EDITS.four_bit + eight,
            lora="use_peft: true and lora_target_modules: all-linear",
            half_weights=f"{weights.key}: bfloat16",
            fused_loss="use_liger_kernel: true" if may_fuse else None,
        ),
        weights_dtype=weights.value,
        chunked_loss=chunked,
        fused_families=None if fused else LIGER_FAMILIES,
        is_reentrant=file["gradient_checkpointing_kwargs.use_reentrant"] is True,
        offloads_activations=file.flag("activation_offloading").value,
        evaluation=arguments.evaluation(file, chunked_loss=chunked),
        generation=generates,
        fills_rows=file.flag("packing").value,
        has_reference=compares or (method == "grpo" and file.get("beta", Amount, 0.0).value > 0),
        sharding=_sharding(file) or launcher.sharding,
    )
    return replace(plan, needs=tuple(_needs(file, plan)))


def _sharding(file: ConfigFile) -> Sharding | None:
    if (sharding := arguments.sharding(file, fsdp_version=2)) and file["fsdp"]:
        kind = arguments.fsdp_options(file).get("state_dict_type")
        return side_files.with_state_dict(sharding, file, kind)
    return sharding


def _weights(file: ConfigFile) -> Setting[Dtype | Literal["auto"]]:
    return file.get(file.first("dtype", "torch_dtype"), Dtype | Literal["auto"], "float32")


def _length(file: ConfigFile, method: Method) -> Setting[int | None]:
    key = file.first("max_length", "max_seq_length")
    unlimited = method == "grpo" or file.values.get(key, 0) is None
    return file.get(key, Count, None if unlimited else 1024)


def _lora(file: ConfigFile) -> Lora:
    targets = _listed(file, "lora_target_modules")
    alone = targets.value[0] if len(targets.value) == 1 else ""
    is_pattern = alone == ALL_LINEAR or (alone and not re.fullmatch(r"[\w.]+", alone))
    return Lora(
        rank=file.get("lora_r", Count, 16),
        alpha=file.get("lora_alpha", Amount, 32.0),
        dropout=file.get("lora_dropout", Amount, 0.05),
        targets=targets.to(alone) if is_pattern else targets,
        target_parameters=_listed(file, "lora_target_parameters").value,
        modules_to_save=_listed(file, "lora_modules_to_save"),
    )


def _listed(file: ConfigFile, key: str) -> Setting[tuple[str, ...]]:
    setting = file.get(key, str | tuple[str, ...], ())
    return setting.to((setting.value,) if isinstance(setting.value, str) else setting.value)


def _needs(file: ConfigFile, plan: RunPlan) -> Iterator[Need]:
    yield from needs.attention_needs(plan.attention, plan.edits.sdpa)
    yield from needs.shared_needs(file, plan)
    switches = {"use_peft": "peft", "use_liger_kernel": "liger-kernel", "use_vllm": "vllm"}
    yield from needs.switch_needs(file, switches)
    yield from needs.tracker_needs(file)
