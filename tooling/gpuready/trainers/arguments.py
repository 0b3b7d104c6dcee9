"""transformers' TrainingArguments, whose keys LLaMA-Factory and TRL take as they are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuready.findings import Finding, Place, failed
from gpuready.model.layers import is_vocabulary_layer
from gpuready.plan.checkpoints import checkpoints_in
from gpuready.plan.run_plan import (
    Edits,
    Evaluation,
    Resuming,
    RunPlan,
    Saving,
    Schedule,
    Setting,
    Sharding,
)
from gpuready.trainers import side_files
from gpuready.trainers.config_file import Amount, ConfigFile, Count
from gpuready.workers.messages.training import Dtype

if TYPE_CHECKING:
    from gpuready.trainers.schema import Keys

# Typed as "this enum, or any text", and then converted to the enum.
_ENUMS = (
    "optim", "lr_scheduler_type", "eval_strategy", "save_strategy", "logging_strategy",
    "hub_strategy",
)  # fmt: skip

EDITS = Edits(
    checkpointing="gradient_checkpointing: true",
    four_bit="load_in_4bit: true",
    unquantized="load_in_4bit: false and load_in_8bit: false",
    bfloat16="bf16: true and fp16: false",
    float16="bf16: false and fp16: true",
    float32="bf16: false and fp16: false",
    sdpa="attn_implementation: sdpa",
    small_optimizer="optim: adamw_8bit",
)


def schedule(file: ConfigFile) -> Schedule:
    steps = file.get("max_steps", int, -1)
    return Schedule(
        epochs=file.get("num_train_epochs", Amount, 3.0),
        max_steps=steps.to(steps.value if steps.value > 0 else None),
        scheduler=file.get("lr_scheduler_type", str, "linear"),
        warmup=file.get(file.first("warmup_steps", "warmup_ratio"), Amount, 0.0),
    )


def precision(file: ConfigFile, *, bf16: bool) -> Setting[Dtype]:
    """`bf16` is that key's default."""
    if file.flag("fp16").value:
        return file.setting("fp16", "float16")
    return file.setting("bf16", "bfloat16" if file.flag("bf16", bf16).value else "float32")


def bits(file: ConfigFile) -> Setting[int | None]:
    four, eight = file.flag("load_in_4bit"), file.flag("load_in_8bit")
    return eight.to(8) if eight.value else four.to(4 if four.value else None)


def output_dir(file: ConfigFile) -> Setting[Path]:
    setting = file.get("output_dir", str, "trainer_output")
    return setting.to(file.resolve(Path(setting.value).expanduser()))


def saving(file: ConfigFile, every: Setting[Any] | None = None, limit: int = 0) -> Saving:
    """`every` and `limit` are for a trainer whose defaults differ from transformers'."""
    strategy, steps = file["save_strategy"], file.get("save_steps", Amount, 500.0)
    if strategy in ("no", False, "epoch", "best"):
        every = file.setting("save_strategy", strategy if strategy in ("epoch", "best") else None)
    kept = file.get("save_total_limit", int, limit)
    return Saving(
        every=every or steps.to(steps.value or None),
        limit=kept.to(max(kept.value, 0) or limit or None),
        only_model=file.flag("save_only_model"),
        loads_best=bool(file.values.get("load_best_model_at_end")),
    )


def resuming(
    file: ConfigFile, output: Path, by: Setting[bool] | None = None, refusal: str | None = None
) -> Resuming:
    """`by` makes the trainer take the newest checkpoint, if there is one and none is named."""
    named = file.get("resume_from_checkpoint", str | bool, None)
    newest = next(iter(checkpoints_in(output)), None)
    if refusal or named.value is False:
        return Resuming(named.to(None), refusal)
    if named.value is True:
        return Resuming(named.to(newest or output / "checkpoint-*"))
    if named.value:
        return Resuming(named.to(file.resolve(named.value)))
    return Resuming(Setting(newest, by.key, by.where) if by and by.value else named.to(None))


def pushes(file: ConfigFile) -> tuple[Setting[object], ...]:
    has_token = file.values.get("hub_token") or ("env" in file.values and file["env.HF_TOKEN"])
    push = file.flag("push_to_hub")
    return (push,) if push.value and not has_token else ()


def needs_gpu(file: ConfigFile, *, bf16: bool) -> tuple[Setting[object], ...]:
    """`bf16` is that key's default."""
    switches = [file.flag("tf32")]
    if not file.flag("use_cpu").value:
        switches += [file.flag("bf16", bf16 and not file["fp16"]), file.flag("bf16_full_eval")]
    return tuple(switch for switch in switches if switch.value)


def batch_size(file: ConfigFile) -> Setting[int]:
    return file.get("per_device_train_batch_size", Count, 8)


def fsdp_options(file: ConfigFile) -> dict[str, Any]:
    return side_files.fsdp_options(side_files.read_mapping(file, "fsdp_config"))


def evaluation(file: ConfigFile, *, chunked_loss: bool) -> Evaluation | None:
    strategy = file[file.first("eval_strategy", "evaluation_strategy")]
    if strategy in (None, False, "no") and not (file["do_eval"] or file["eval_on_start"]):
        return None
    batch = file.get("per_device_eval_batch_size", Count, 8)
    return Evaluation(batch_size=batch, chunked_loss=chunked_loss)


def sharding(file: ConfigFile, fsdp_version: int) -> Sharding | None:
    """That version is the default of the transformers that the trainer takes."""
    if file["fsdp"]:
        options = {"version": fsdp_version} | fsdp_options(file)
        return side_files.fsdp(file.setting("fsdp", None), options, file["fsdp"])
    return side_files.deepspeed(file, "deepspeed")


def close_choices(keys: Keys) -> Keys:
    for name in _ENUMS:
        if name in keys and keys[name].choices:
            keys[name].kinds = []
    return keys


def scaler_fault(plan: RunPlan, dtype: object, fix: str, where: Iterable[Place]) -> list[Finding]:
    """For a run with fp16's gradient scaler, which has trainable weights of this type."""
    if dtype not in ("float16", "bfloat16") or plan.sharding or plan.uses_unsloth:
        return []
    detail = f"with fp16, the gradient scaler cannot unscale trainable {dtype} weights"
    if plan.hardware.has_bf16:
        fix = f"set {plan.edits.bfloat16}, or {fix}"
    return [failed("config.mixed-dtypes", detail, fix, where)]


def trains_loaded_weights(plan: RunPlan) -> bool:
    """In the type that they were loaded in. Only an adapter's own are float32 regardless."""
    saved = plan.lora and plan.lora.modules_to_save
    return plan.adapter == "full" or any(map(is_vocabulary_layer, saved.value if saved else ()))


def faults(file: ConfigFile, plan: RunPlan) -> Iterator[Finding]:
    if file["bf16"] and file["fp16"]:
        yield file.fault("fp16", "bf16 and fp16 are both true", "keep one of them")
    if file["deepspeed"] and file["fsdp"]:
        yield file.fault("fsdp", "deepspeed and fsdp are both set", "keep one of them")
    yield from side_files.deepspeed_faults(file, "deepspeed", plan)
    if file["load_best_model_at_end"]:
        saves = file["save_strategy"] or "steps"
        evaluates = file[file.first("eval_strategy", "evaluation_strategy")] or "no"
        every, after = file["save_steps"] or 500, file["eval_steps"] or file["logging_steps"]
        if saves not in ("best", evaluates):
            detail = (
                f"load_best_model_at_end needs one strategy; save_strategy is {saves}, and"
                f" eval_strategy is {evaluates}"
            )
            yield file.fault("load_best_model_at_end", detail, f"set eval_strategy: {saves}")
        elif saves == "steps" and type(every) is type(after) is int and every % after:
            detail = "load_best_model_at_end needs save_steps to be a multiple of eval_steps"
            yield file.fault("save_steps", detail, f"set save_steps: {after}")
