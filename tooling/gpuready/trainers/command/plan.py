"""An observed training as a plan."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from gpuready.findings import Finding, failed
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import (
    LIGER_FAMILIES,
    Evaluation,
    Lora,
    Method,
    Need,
    Quantization,
    Remedy,
    RunPlan,
    Saving,
    Setting,
)
from gpuready.trainers import arguments, generation, needs, side_files
from gpuready.trainers.command.settings import Observed
from gpuready.workers.messages.observer import Training
from gpuready.workers.messages.training import Dtype

_METHODS: dict[str, Method] = {
    "GRPO": "grpo", "RLOO": "grpo", "DPO": "dpo", "KTO": "kto", "ORPO": "orpo", "CPO": "orpo",
    "Reward": "reward", "GKD": "other", "OnlineDPO": "other",
}  # fmt: skip
_QUANTIZED = "quantization_config=BitsAndBytesConfig(load_in_4bit=True)"
_EDITS = replace(
    arguments.EDITS,
    four_bit=f"{_QUANTIZED} where the model is loaded",
    unquantized="quantization_config=None",
    lora='model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))',
    half_weights="dtype=torch.bfloat16 where the model is loaded",
    fused_loss="use_liger_kernel: true",
)
_EDITS_OF_A_LOOP = replace(
    _EDITS,
    checkpointing="model.gradient_checkpointing_enable()",
    bfloat16="dtype=torch.bfloat16 in autocast, with no GradScaler",
    float16="dtype=torch.float16 in autocast, with a GradScaler",
    float32="enabled=False in autocast",
    fused_loss=None,
    small_optimizer="optimizer = bitsandbytes.optim.AdamW8bit(...)",
)
_SPREADING = ("auto", "balanced", "balanced_low_0", "sequential")
_UNMODELLED = ("other_quantization", "use_dora", "parallelism_config")


def launcher(file: Observed) -> side_files.Launcher:
    told = file.values["launched"]
    options, nodes = told.get("options", {}), told.get("nodes", 1)
    named, sharding = Setting(None, "the launcher", is_default=False), None
    if told.get("library") == "fsdp":
        sharding = side_files.fsdp(named, fsdp := side_files.fsdp_options(options))
        if fsdp.get("state_dict_type") == "SHARDED_STATE_DICT":
            whole = Remedy("set fsdp_state_dict_type to FULL_STATE_DICT for the launcher", ())
            sharding = replace(sharding, saves_parts=whole)
    elif told.get("library") == "deepspeed":
        gather = Remedy("set zero3_save_16bit_model to true for the launcher", ())
        sharding = side_files.launched_deepspeed(file, "launched.options", named, gather)
    checkpoints = str(options.get("fsdp_activation_checkpointing")).lower() == "true"
    return side_files.Launcher(
        named.to(told.get("processes", 1) * nodes), nodes, sharding, checkpoints
    )


def read(file: Observed, training: Training, offered: Hardware) -> RunPlan:
    values, started = file.values, launcher(file)
    if others := values["other_bytes"]:  # they leave that much less of the card
        gpus = tuple(replace(gpu, used=(gpu.used or 0) + others) for gpu in offered.gpus)
        offered = replace(offered, gpus=gpus)
    hardware = started.use(offered)
    has_idle_gpus = (
        "processes" not in values["launched"] and min(values["gpus"], len(offered.gpus)) > 1
    )
    splits = has_idle_gpus and values.get("device_map") in _SPREADING
    weights = cast(Dtype, values.get("dtype" if arguments.bits(file).value else "embedding_dtype"))
    precision = arguments.precision(file, bf16=False)
    if precision.value == "float32":  # without autocast it computes in the weights' own type
        precision = file.setting("dtype", values["embedding_dtype"])
    widths, steps = training["batches"]["widths"], training.get("steps")
    schedule = arguments.schedule(file)
    counted = schedule.max_steps if schedule.max_steps.value else schedule.epochs
    unmodelled = [file.setting(key, values[key]) for key in _UNMODELLED if values.get(key)]
    unmodelled += [Setting(True, name) for name in values.get("unmodelled", [])]
    if has_idle_gpus and not splits and "trainer" in values:
        unmodelled.append(Setting(True, "DataParallel, which Trainer uses without a launcher"))
    is_lora = values.get("peft_type") == "LORA"
    batch = arguments.batch_size(file)
    checkpointing = file.flag("gradient_checkpointing")
    plan = RunPlan(
        trainer="command",
        config=file.path,
        base_model=file.get("model", str, ""),
        trust_remote_code=file.flag("trust_remote_code"),
        method=(method := _method(values)),
        lora=_lora(file) if is_lora else None,
        other_adapter=file.get("peft_type", str, "")
        if values["peft_type"] and not is_lora
        else None,
        quantization=Quantization(
            bits=arguments.bits(file),
            quant_type=values.get("bnb_4bit_quant_type", "fp4"),
            double_quant=bool(values.get("bnb_4bit_use_double_quant")),
            compute_dtype=file.get("bnb_4bit_compute_dtype", Dtype, precision.value),
        ),
        precision=precision,
        attention=file.get("attn_implementation", str, None),
        gradient_checkpointing=checkpointing.to(
            checkpointing.value or values["is_checkpointed"] or started.checkpoints_activations
        ),
        optimizer=file.get("optim", str, "adamw_torch"),
        learning_rate=file.get("learning_rate", float, 0.0),
        max_seq_length=file.setting("max_length", max(widths, default=None)),
        batch_size=batch,
        gradient_accumulation_steps=file.get("gradient_accumulation_steps", int, 1),
        schedule=replace(schedule, max_steps=counted.to(steps)),
        output_dir=arguments.output_dir(file),
        saving=_saving(file, steps),
        resuming=arguments.resuming(file, arguments.output_dir(file).value)
        if "trainer" in values
        else None,
        hardware=offered.first(values["gpus"]) if splits else hardware,
        splits_layers=splits,
        edits=_EDITS if "trainer" in values else _EDITS_OF_A_LOOP,
        weights_dtype=weights,
        upcasts="all" if weights != "float32" and values["embedding_dtype"] == "float32" else None,
        trained_names=tuple(names) if (names := values["trained_names"]) else None,
        chunked_loss=not values.get("holds_logits") or bool(values.get("use_liger_kernel")),
        fused_families=LIGER_FAMILIES if values.get("holds_logits") else None,
        uses_unsloth=bool(values.get("uses_unsloth")),
        offloads_activations=bool(values.get("activation_offloading")),
        fills_rows=len(widths) == 1,
        drops_last_batch=bool(values.get("dataloader_drop_last")),
        has_reference=method in ("dpo", "kto") and not values.get("precompute_ref_log_probs"),
        sharding=arguments.sharding(file, fsdp_version=2) or started.sharding,
        evaluation=_evaluation(file, training),
        generation=generation.read(file, "", batch.value, hardware.world_size, "colocate")
        if method == "grpo"
        else None,
        unmodelled=tuple(unmodelled),
    )
    return replace(plan, needs=tuple(_needs(file, plan)))


def _method(values: dict[str, Any]) -> Method:
    kinds = (name.removesuffix("Trainer") for name in values.get("trainer", []))
    plain: Method = "classification" if values["is_classifier"] else "sft"
    return next((_METHODS[kind] for kind in kinds if kind in _METHODS), plain)


def _lora(file: Observed) -> Lora:
    targets = file["target_modules"] or ()
    # peft adds a classifier's head, which the model's files lack.
    whole = [name for name in file["modules_to_save"] or () if name not in ("classifier", "score")]
    return Lora(
        rank=file.get("r", int, 8),
        alpha=file.get("lora_alpha", float, 8.0),
        dropout=file.get("lora_dropout", float, 0.0),
        bias=file["bias"] or "none",
        targets=file.setting(
            "target_modules", targets if isinstance(targets, str) else tuple(targets)
        ),
        target_parameters=tuple(file["target_parameters"] or ()),
        modules_to_save=file.setting("modules_to_save", tuple(whole)),
    )


def _saving(file: Observed, steps: int | None) -> Saving:
    saving = arguments.saving(file)
    if "trainer" not in file.values:
        return replace(saving, every=saving.every.to(None), is_understood=False)
    if saving.every.value == "epoch" and steps and file["max_steps"] <= 0:
        return replace(saving, every=saving.every.to(max(steps / file["num_train_epochs"], 1)))
    return saving


def _evaluation(file: Observed, training: Training) -> Evaluation | None:
    if (seen := training.get("evaluated")) is None:
        return None
    return Evaluation(
        batch_size=file.get("per_device_eval_batch_size", int, 8),
        rows=seen["rows"],
        length=seen["width"] or None,
        keeps_logits=file.setting("compute_metrics", True) if seen["kept_bytes"] else None,
        kept_bytes_a_token=None if seen["keeps_logits"] else seen["kept_bytes"],
        accumulation_steps=file.get("eval_accumulation_steps", int, None),
        chunked_loss=not (file["holds_logits"] or seen["keeps_logits"]),
    )


def _needs(file: Observed, plan: RunPlan) -> Iterator[Need]:
    yield from needs.attention_needs(plan.attention, plan.edits.sdpa)
    yield from needs.shared_needs(file, plan)
    yield from needs.switch_needs(file, {"use_liger_kernel": "liger-kernel", "use_vllm": "vllm"})
    yield from needs.tracker_needs(file)
    if plan.needs_bitsandbytes:
        setting = plan.quantization.bits if plan.quantization.bits.value else plan.optimizer
        way_out = f"do without {setting.key}"
        yield Need(setting=setting, name=setting.key, way_out=way_out, packages=("bitsandbytes",))


def faults(file: Observed, plan: RunPlan) -> Iterator[Finding]:
    """What only a GPU, or a package that the rehearsal did without, would have refused."""
    values, bits = file.values, plan.quantization.bits
    halves = sorted({"float16", "bfloat16"} & set(values["trained_dtypes"]))
    if values.get("has_scaler") and halves:
        fix = "load the model with dtype=torch.float32"
        if plan.lora:
            fix = "before training, set p.data = p.data.float() for each p that requires_grad"
        where = (*file.place("dtype"), *file.place("fp16"))
        yield from arguments.scaler_fault(plan, halves[0], fix, where)
    if bits.value and not values["peft_type"] and "trainer" in values:
        detail = "quantized weights cannot be trained, and there is no adapter"
        yield failed("config.bad-value", detail, f"set {plan.edits.lora}", bits.where)
    yield from launcher(file).faults(plan.hardware)
    yield from side_files.deepspeed_faults(file, "deepspeed", plan)
    yield from file.side_problems.values()
