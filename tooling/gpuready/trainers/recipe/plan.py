"""A recipe as a plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gpuready.plan.hardware import Hardware
from gpuready.plan.precision import overflows_fp16
from gpuready.plan.run_plan import (
    Edits,
    Evaluation,
    Lora,
    Need,
    Quantization,
    RunPlan,
    Saving,
    Schedule,
    Setting,
    Sharding,
)
from gpuready.project import Project
from gpuready.recipe.schema import Training
from gpuready.trainers.needs import attention_needs, tracker_need
from gpuready.workers.messages.training import Dtype

T = TypeVar("T")


def read(
    project: Project, offered: Hardware, model_config: Callable[[], dict[str, Any]]
) -> RunPlan:
    recipe, loaded = project.require_recipe(), project.loaded
    assert loaded is not None
    model, lora, training, quantization = (
        recipe.model,
        recipe.lora,
        recipe.training,
        recipe.quantization,
    )

    def setting(key: str, value: T) -> Setting[T]:
        return Setting(value, key, tuple(loaded.place(key)), key not in loaded.lines)

    # Unlike the others, it uses one of this machine's GPUs unless it is told to use more.
    processes = offered.cluster.processes if offered.cluster else 1
    hardware = offered if offered.is_elsewhere else offered.first(processes)
    sharding = None
    if training.sharding == "fsdp":
        sharding = Sharding(library=setting("training.sharding", "fsdp"), stage=3)
        if len(offered.gpus) > 1 and not offered.cluster:
            hardware = offered.spread(len(offered.gpus))
    precision = _precision(training, hardware, model_config)
    compute = quantization.bnb_4bit_compute_dtype
    warmup = "warmup_ratio" if training.warmup_ratio else "warmup_steps"
    attention = setting("model.attn_implementation", model.attn_implementation)
    tracker = setting("training.report_to", training.report_to)
    batch = setting("training.per_device_train_batch_size", training.per_device_train_batch_size)
    return RunPlan(
        trainer="gpuready",
        config=loaded.path,
        base_model=setting("model.base_model", model.base_model),
        trust_remote_code=setting("model.trust_remote_code", model.trust_remote_code),
        method="sft",
        lora=Lora(
            rank=setting("lora.r", lora.r),
            alpha=setting("lora.alpha", lora.alpha),
            dropout=setting("lora.dropout", lora.dropout),
            bias=lora.bias,
            targets=setting("lora.target_modules", lora.target_modules),
            modules_to_save=setting("lora.modules_to_save", lora.modules_to_save),
            special_tokens=model.special_tokens,
        ),
        quantization=Quantization(
            bits=setting("quantization.load_in_4bit", 4 if quantization.load_in_4bit else None),
            quant_type=quantization.bnb_4bit_quant_type,
            double_quant=quantization.bnb_4bit_use_double_quant,
            compute_dtype=setting(
                "quantization.bnb_4bit_compute_dtype",
                compute if hardware.gpus and compute != "auto" else precision,
            ),
        ),
        precision=setting(
            "training.bf16" if precision == "bfloat16" else "training.fp16", precision
        ),
        attention=attention,
        gradient_checkpointing=setting(
            "training.gradient_checkpointing", training.gradient_checkpointing
        ),
        optimizer=setting("training.optim", training.optim),
        learning_rate=setting("training.learning_rate", training.learning_rate),
        max_seq_length=setting("model.max_seq_length", model.max_seq_length),
        batch_size=batch,
        gradient_accumulation_steps=setting(
            "training.gradient_accumulation_steps", training.gradient_accumulation_steps
        ),
        schedule=Schedule(
            epochs=setting("training.num_train_epochs", training.num_train_epochs),
            max_steps=setting("training.max_steps", training.max_steps),
            scheduler=setting("training.lr_scheduler_type", training.lr_scheduler_type),
            warmup=setting(f"training.{warmup}", getattr(training, warmup)),
        ),
        output_dir=setting("training.output_dir", project.resolve(training.output_dir)),
        saving=Saving(
            every=setting("training.save_steps", training.save_steps),
            limit=setting("training.save_total_limit", training.save_total_limit),
        ),
        hardware=hardware,
        edits=_EDITS,
        sharding=sharding,
        chunked_loss=True,
        is_lean=True,
        evaluation=Evaluation(batch_size=batch, chunked_loss=True),
        chooses_checkpointing="training.gradient_checkpointing" not in loaded.lines,
        needs=(
            *attention_needs(attention, _EDITS.sdpa),
            *tracker_need(tracker),
            *_sharding_needs(sharding, quantization.load_in_4bit),
        ),
    )


_EDITS = Edits(
    checkpointing="training.gradient_checkpointing: true",
    four_bit="quantization.load_in_4bit: true",
    unquantized="quantization.load_in_4bit: false",
    bfloat16="training.bf16: true and training.fp16: false",
    float16="training.bf16: false and training.fp16: true",
    float32="training.bf16: false and training.fp16: false",
    sdpa="model.attn_implementation: sdpa",
    sharding="training.sharding: fsdp",
)


def _sharding_needs(sharding: Sharding | None, in_4_bits: bool) -> Iterator[Need]:
    """Before 2.8, FSDP2 refuses a float32 adapter on bf16 weights, and before 2.12.1 uint8 ones."""
    if sharding:
        yield Need(
            setting=sharding.library,
            name="sharding in 4 bits" if in_4_bits else "sharding",
            way_out=f"remove {sharding.library.key}",
            torch="2.12.1" if in_4_bits else "2.8",
        )


def _precision(
    training: Training, hardware: Hardware, model_config: Callable[[], dict[str, Any]]
) -> Dtype:
    """A CPU always computes in float32: with AVX2, bf16 is several times slower."""
    if not hardware.gpus:
        return "float32"
    if training.bf16 or training.fp16:
        return "bfloat16" if training.bf16 else "float16"
    if training.bf16 is None and hardware.has_bf16:
        return "bfloat16"
    if training.fp16 is None and not overflows_fp16(model_config()):
        return "float16"
    return "float32"
