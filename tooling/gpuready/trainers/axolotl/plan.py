"""An axolotl config as a plan, with axolotl's defaults."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from gpuready.model.layers import ALL_LINEAR
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import (
    Edits,
    Evaluation,
    Lora,
    Method,
    Need,
    Quantization,
    RunPlan,
    Schedule,
    Setting,
    Sharding,
)
from gpuready.trainers import arguments, generation, needs, side_files
from gpuready.trainers.axolotl.cache import prepared_rows
from gpuready.trainers.config_file import Amount, ConfigFile, Count
from gpuready.workers.messages.training import Dtype

# The older flags, in the order in which axolotl prefers them.
ATTENTION_FLAGS = {
    "xformers_attention": "xformers", "sage_attention": "sage", "flex_attention": "flex_attention",
    "flash_attention": "flash_attention_2", "sdp_attention": "sdpa", "eager_attention": "eager",
}  # fmt: skip
LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel")
_METHODS: dict[str, Method] = {
    "dpo": "dpo", "ipo": "dpo", "kto": "kto", "orpo": "orpo", "grpo": "grpo",
}  # fmt: skip
_PLUGIN_PACKAGES = {
    "liger": "liger-kernel", "cut_cross_entropy": "cut-cross-entropy", "swanlab": "swanlab",
    "llm_compressor": "llmcompressor", "densemixer": "densemixer",
}  # fmt: skip
_SWITCHES = {
    "qat": "torchao", "use_ray": "ray", "use_mlflow": "mlflow", "use_comet": "comet-ml",
    "tokenizer_use_mistral_common": "mistral-common", "use_onebitllms": "onebitllms",
}  # fmt: skip
# They save a little of what a checkpointed layer holds, so the trace errs on the safe side.
_SMALL_SAVINGS = (
    *LORA_KERNELS, "liger_rope", "liger_rms_norm", "liger_rms_norm_gated", "liger_layer_norm",
    "liger_glu_activation", "liger_swiglu",
)  # fmt: skip
_CONTEXT_PARALLEL = ("context_parallel_size", "sequence_parallel_degree")  # and its old name
_LIGER = "axolotl.integrations.liger.LigerPlugin"
_UNDERSTOOD_PLUGINS = {"liger", "cut_cross_entropy", "swanlab", "lm_eval"}


def method(file: ConfigFile) -> Method:
    if rl := file["rl"]:
        return _METHODS.get(str(rl), "other")
    if file["reward_model"] or file["process_reward_model"]:
        return "reward"
    return "pretrain" if file["pretraining_dataset"] else "sft"


def plugins(file: ConfigFile) -> dict[str, Setting[str]]:
    """axolotl's own by their folder's name, and others by their whole name."""
    listed: tuple[str, ...] = file.get("plugins", tuple[str, ...], ()).value
    prefix = "axolotl.integrations."
    return {
        name.removeprefix(prefix).partition(".")[0] if name.startswith(prefix) else name: (
            file.setting(f"plugins[{index}]", name)
        )
        for index, name in enumerate(listed)
    }


def read(
    file: ConfigFile, hardware: Hardware, launcher: side_files.Launcher, is_known_release: bool
) -> RunPlan:
    kind, adapter = method(file), file.get("adapter", str, None)
    precision, attention = _precision(file, hardware), _attention(file)
    fsdp = side_files.fsdp_options(file["fsdp_config"])
    checkpoints = file["gradient_checkpointing"] or fsdp.get("activation_checkpointing")
    batch = file.get("micro_batch_size", Count, 1)
    sharding = _sharding(file) or launcher.sharding
    quantizes_experts = file.flag("quantize_moe_experts").value
    is_whole = not sharding or (sharding.library.value == "deepspeed" and sharding.stage < 3)
    offloads = file["gradient_checkpointing"] in ("offload", "offload_disk")
    offloads |= bool(file["activation_offloading"])
    output = file.get("output_dir", str, "./model-out")
    is_lora = adapter.value in ("lora", "qlora")
    file.acknowledge(*_SMALL_SAVINGS, "fsdp_version", "bf16", "bfloat16", "pad_to_sequence_len")
    plan = RunPlan(
        trainer="axolotl",
        config=file.path,
        base_model=file.get("base_model", str, ""),
        trust_remote_code=file.flag("trust_remote_code"),
        method=kind,
        lora=_lora(file) if is_lora else None,
        other_adapter=adapter.to(adapter.value) if adapter.value and not is_lora else None,
        quantization=Quantization(bits=arguments.bits(file), compute_dtype=precision),
        precision=precision,
        attention=attention,
        gradient_checkpointing=file.setting("gradient_checkpointing", bool(checkpoints)),
        optimizer=file.get("optimizer", str, "adamw_torch_fused"),
        learning_rate=file.get("learning_rate", Amount, 0.0),
        max_seq_length=file.get("sequence_len", Count, 512),
        batch_size=batch,
        gradient_accumulation_steps=file.get("gradient_accumulation_steps", Count, 1),
        schedule=_schedule(file),
        output_dir=output.to(file.resolve(output.value)),
        saving=arguments.saving(file, _saves_every(file), limit=4),
        resuming=arguments.resuming(
            file, file.resolve(output.value), file.flag("auto_resume_from_checkpoints")
        ),
        data_cache=prepared_rows(file, is_known_release),
        pushes=_switched_on(file, "hub_model_id", "push_dataset_to_hub"),
        needs_gpu=tuple(s for s in _switched_on(file, "bf16", "bfloat16") if s.value is True),
        hardware=hardware,
        edits=_edits(file, attention, kind),
        trained_names=None if is_lora else _unfrozen(file),
        # It prepares a quantized model as peft does, and casts back all but fused experts.
        upcasts="experts" if is_whole and not quantizes_experts else None,
        quantizes_experts=quantizes_experts,
        expands_segments=True,
        is_reentrant=file["gradient_checkpointing_kwargs.use_reentrant"] is not False,
        offloads_activations=offloads,
        evaluation=_evaluation(file, batch),
        generation=generation.read(file, "trl.", batch.value, hardware.world_size, "server")
        if kind == "grpo"
        else None,
        chunked_loss=kind in ("sft", "pretrain") and _chunks_loss(file),
        fills_rows=bool(file["sample_packing"] or file["pad_to_sequence_len"]),
        drops_last_batch=kind == "sft" and file["dataloader_drop_last"] is not False,
        has_reference=kind in ("dpo", "kto") or (kind == "grpo" and bool(file["trl.beta"])),
        sharding=sharding,
        extends_context=bool(file[file.first("model_config", "overrides_of_model_config")]),
        unmodelled=tuple(
            setting.to(setting.value)
            for name, setting in plugins(file).items()
            if name not in _UNDERSTOOD_PLUGINS
        ),
    )
    return replace(plan, needs=tuple(_needs(file, plan)))


def _lora(file: ConfigFile) -> Lora:
    targets: Setting[str | tuple[str, ...]]
    targets = file.get("lora_target_modules", str | tuple[str, ...], ())
    if file["lora_target_linear"]:
        named = (targets.value,) if isinstance(targets.value, str) else targets.value
        targets = targets.to((ALL_LINEAR, *named))
    parameters = file.get("lora_target_parameters", str | tuple[str, ...], ()).value
    return Lora(
        rank=file.get("lora_r", Count, 8),
        alpha=file.get("lora_alpha", Amount, 8.0),
        dropout=file.get("lora_dropout", Amount, 0.0),
        targets=targets,
        target_parameters=(parameters,) if isinstance(parameters, str) else parameters,
        modules_to_save=file.get("lora_modules_to_save", tuple[str, ...], ()),
        drops_out_experts=False,
    )


def _unfrozen(file: ConfigFile) -> tuple[str, ...] | None:
    """In its patterns a dot is literal unless + follows. A range of rows still trains the whole."""
    patterns: tuple[str, ...] = file.get("unfrozen_parameters", tuple[str, ...], ()).value
    names = (re.sub(r"\[[0-9]*(:[0-9]*)?\]$", "", pattern) for pattern in patterns)
    return tuple("^" + re.sub(r"\.(?!\+)", r"\\.", name) for name in names) or None


def _evaluation(file: ConfigFile, batch: Setting[int]) -> Evaluation | None:
    if not (file["val_set_size"] or file["test_datasets"]):
        return None
    return Evaluation(
        batch_size=file.get("eval_batch_size", Count, batch.value),
        chunked_loss="cut_cross_entropy" in plugins(file) and _chunks_loss(file),
    )


def _precision(file: ConfigFile, hardware: Hardware) -> Setting[Dtype]:
    bf16, fp16 = file.values.get("bf16", "auto"), file["fp16"] or file["float16"]
    if bf16 is True or file["bfloat16"]:
        return file.setting("bf16", "bfloat16")
    if fp16:
        return file.setting("fp16", "float16")
    if bf16 != "auto" or not hardware.gpus:
        return file.setting("bf16", "float32")
    # axolotl asks torch, which counts emulated bf16, so "auto" is bf16 even before Ampere.
    return file.setting("bf16", "bfloat16")


def _attention(file: ConfigFile) -> Setting[str | None]:
    flags = [flag for flag in ATTENTION_FLAGS if file[flag]]
    if flags and not file["attn_implementation"]:
        return file.setting(flags[0], ATTENTION_FLAGS[flags[0]])
    return file.get("attn_implementation", str, None)


def _schedule(file: ConfigFile) -> Schedule:
    steps = file.get("max_steps", int, 0)
    file.acknowledge("warmup_ratio")  # rounded down, so it never outlasts the run
    return Schedule(
        epochs=file.get("num_epochs", Amount, 1.0),
        max_steps=steps.to(steps.value if steps.value > 0 else None),
        scheduler=file.get("lr_scheduler", str, "cosine"),
        warmup=file.get("warmup_steps", Amount, 0.0),
    )


def _saves_every(file: ConfigFile) -> Setting[object] | None:
    """None where it is as in transformers."""
    each_epoch = file.get("saves_per_epoch", Amount, 0.0)
    if (saves := each_epoch.value * file.get("num_epochs", Amount, 1.0).value) > 1:
        return each_epoch.to(1 / saves)
    return None if file["save_steps"] or file["save_strategy"] else each_epoch.to("epoch")


def _switched_on(file: ConfigFile, *keys: str) -> tuple[Setting[object], ...]:
    return tuple(file.setting(key, file[key]) for key in keys if file[key])


def _chunks_loss(file: ConfigFile) -> bool:
    used = plugins(file)
    return bool(
        ("cut_cross_entropy" in used and file["cut_cross_entropy"] is not False)
        or ("liger" in used and file["liger_fused_linear_cross_entropy"])
    )


def _sharding(file: ConfigFile) -> Sharding | None:
    key = file.first("fsdp_config", "fsdp")
    if file[key]:
        options = side_files.fsdp_options(file["fsdp_config"])
        options.pop("sharding_strategy", None)  # its schema drops this one
        options["version"] = file["fsdp_version"] or options.get("version")
        sharding = side_files.fsdp(file.setting(key, None), options, file["fsdp"])
        kind, final = options.get("state_dict_type"), options.get("final_state_dict_type")
        gathers = final == "FULL_STATE_DICT" or (not sharding.is_flat and file["adapter"])
        return replace(
            side_files.with_state_dict(sharding, file, kind),
            gathers_at_end="always" if gathers else "from a checkpoint",
        )
    return side_files.deepspeed(file, "deepspeed")


def _edits(file: ConfigFile, attention: Setting[str | None], kind: Method) -> Edits:
    eight = " and load_in_8bit: false" if file["load_in_8bit"] else ""
    flag = f" and {attention.key}: false" if attention.key in ATTENTION_FLAGS else ""
    listed = dict.fromkeys([*(setting.value for setting in plugins(file).values()), _LIGER])
    fused = f"plugins: [{', '.join(listed)}] and liger_fused_linear_cross_entropy: true"
    fused += " and liger_cross_entropy: false" if file.values.get("liger_cross_entropy") else ""
    return replace(
        arguments.EDITS,
        four_bit=f"adapter: qlora and load_in_4bit: true{eight}",
        unquantized=f"adapter: lora and {arguments.bits(file).key}: false",
        sdpa=f"attn_implementation: sdpa{flag}",
        lora="adapter: lora and lora_r: 16 and lora_alpha: 32 and lora_target_linear: true",
        fused_loss=fused if kind in ("sft", "pretrain") else None,
        small_optimizer="optimizer: adamw_8bit",
        quantized_experts="quantize_moe_experts: true",
        plain_kernels=" and ".join(f"{key}: false" for key in LORA_KERNELS),
    )


def _needs(file: ConfigFile, plan: RunPlan) -> Iterator[Need]:
    yield from needs.attention_needs(plan.attention, plan.edits.sdpa)
    for need in needs.shared_needs(file, plan):
        yield replace(need, capability=(9, 0)) if need.name == "fp8" else need
    yield from needs.switch_needs(file, _SWITCHES)
    for name, setting in plugins(file).items():
        if name in _PLUGIN_PACKAGES and file[name] is not False:
            yield Need(
                setting=setting,
                name=setting.value.rpartition(".")[2],
                way_out="take it out of plugins",
                packages=(_PLUGIN_PACKAGES[name],),
            )
    if file.values.get("wandb_project") and file.values.get("wandb_mode") != "disabled":
        for need in needs.tracker_need(
            Setting("wandb", "wandb_project", file.place("wandb_project"))
        ):
            is_online = file.values.get("wandb_mode") != "offline"
            yield replace(need, way_out="remove wandb_project", logs_in=is_online)
    in_parts = dict.fromkeys(_CONTEXT_PARALLEL, "ring-flash-attn")
    for key, package in (in_parts | {"trl.use_vllm": "vllm"}).items():
        if _is_on(file.values.get(key) if "." not in key else file[key]):
            switch = Setting(True, key, file.place(key), is_default=False)
            yield Need(setting=switch, name=key, way_out=f"remove {key}", packages=(package,))


def _is_on(value: object) -> bool:
    return value is True or (isinstance(value, int) and value > 1)
