"""Settings that axolotl refuses as it starts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from gpuready.base.suggestions import suggest
from gpuready.findings import Finding, failed
from gpuready.plan.run_plan import RunPlan
from gpuready.trainers import arguments, side_files
from gpuready.trainers.axolotl.plan import ATTENTION_FLAGS, LORA_KERNELS
from gpuready.trainers.config_file import ConfigFile
from gpuready.trainers.generation import group_faults

if TYPE_CHECKING:
    from gpuready.model.tokenizer import Tokenizer

_EXCLUSIVE = (
    ("batch_size", "gradient_accumulation_steps"), ("warmup_steps", "warmup_ratio"),
    ("save_steps", "saves_per_epoch"), ("eval_steps", "evals_per_epoch"), ("deepspeed", "fsdp"),
    ("val_set_size", "pretraining_dataset"),
    ("val_set_size", "streaming"), ("sample_packing", "rl"), ("max_memory", "gpu_memory_limit"),
    ("load_in_8bit", "load_in_4bit"), ("lora_dropout", "lora_target_parameters"),
    ("lr_groups", "loraplus_lr_ratio"), ("load_in_4bit", "model_quantization_config"),
    ("lora_target_linear", "quantize_moe_experts"), ("relora", "deepspeed"),
    ("chunked_cross_entropy", "liger_fused_linear_cross_entropy"),
    ("liger_cross_entropy", "liger_fused_linear_cross_entropy"),
    *((flag, "attn_implementation") for flag in ATTENTION_FLAGS),
    *((kernel, key) for kernel in LORA_KERNELS for key in ("load_in_8bit", "trust_remote_code")),
)  # fmt: skip
# A key, and another that it cannot do without.
_DEPENDS = (
    ("load_in_4bit", "adapter", "qlora"), ("load_in_8bit", "adapter", "lora"),
    ("pretraining_dataset", "max_steps", "1000"), ("streaming", "max_steps", "1000"),
    ("push_dataset_to_hub", "hf_use_auth_token", "true"),
    ("activation_offloading", "gradient_checkpointing", "true"),
    ("early_stopping_patience", "save_steps", "100"),
    ("early_stopping_patience", "eval_steps", "100"),
)  # fmt: skip
# Still in the schema of the newest release, which raises if they are set.
_WITHDRAWN = (
    "max_packed_sequence_len", "rope_scaling", "s2_attention", "flash_attn_rms_norm", "rpo_alpha",
    "dpo_use_logits_to_keep", "dpo_generate_during_eval", "dpo_norm_loss",
    "unsloth_cross_entropy_loss", "unsloth_lora_mlp", "unsloth_lora_qkv", "unsloth_lora_o",
    "unsloth_rms_norm", "unsloth_rope",
)  # fmt: skip
_ADAPTERS = ("lora", "qlora", "llama-adapter")  # a plugin can add more
_EMBEDDINGS = {
    "gpt_neox": ("embed_in", "embed_out"),
    "falcon": ("word_embeddings", "lm_head"),
    "nemotron_h": ("embeddings", "lm_head"),
}


def faults(file: ConfigFile, plan: RunPlan) -> Iterator[Finding]:
    # Not through `file[key]`: to know that two keys clash is not to know what each does.
    written = file.values.get
    for key in ("learning_rate", *(("lora_r", "lora_alpha") if plan.lora else ())):
        if written(key) is None:
            yield file.fault(key, f"{key} is missing", f"add {key}")
    for one, other in _EXCLUSIVE:
        if written(one) and written(other):
            yield file.fault(one, f"{one} and {other} cannot both be set", f"remove {one}")
    whole, batch = file["batch_size"], plan.batch_size.value
    if (
        isinstance(whole, int)
        and whole >= 2 * batch
        and plan.gradient_accumulation_steps.is_default
    ):
        detail = f"axolotl derives no accumulation from batch_size, so a GPU's step is {batch} rows"
        fix = f"replace it with gradient_accumulation_steps: {whole // batch}"
        yield replace(file.fault("batch_size", detail, fix), status="warn")
    for key, other, example in _DEPENDS:
        if written(key) and not written(other):
            yield file.fault(key, f"{key} needs {other}", f"add it, as in {other}: {example}")
    if (named := plan.other_adapter) and named.value not in _ADAPTERS and not written("plugins"):
        detail = f"axolotl has no adapter {named.value!r}, and no plugin is named"
        yield file.fault("adapter", detail, suggest(named.value, _ADAPTERS))
    if written("adapter") == "qlora" and not written("load_in_4bit"):
        yield file.fault("adapter", "qlora needs 4-bit weights", f"set {plan.edits.four_bit}")
    lora = None if written("lora_model_dir") else plan.lora
    if lora and not (lora.targets.value or lora.target_parameters):
        yield file.fault("adapter", "no layer is named for LoRA", "set lora_target_linear: true")
    if plan.method == "kto" and written("remove_unused_columns") is not False:
        yield file.fault("rl", "KTO needs every column", "set remove_unused_columns: false")
    if plan.method == "grpo" and file["trl.num_generations"]:
        yield from group_faults(file, plan, "trl.", processes=1)  # axolotl leaves the GPUs out
    loads_in_fp16 = written("fp16") and plan.gpus and plan.precision.value == "float16"
    if loads_in_fp16 and arguments.trains_loaded_weights(plan):
        fix = f"set {plan.edits.float32}"
        yield from arguments.scaler_fault(plan, "float16", fix, file.place("fp16"))
    yield from _schedule_faults(file)
    yield from _sharding_faults(file, plan)
    yield from side_files.deepspeed_faults(file, "deepspeed", plan)


def _schedule_faults(file: ConfigFile) -> Iterator[Finding]:
    written = file.values.get
    for strategy, steps in (
        ("save_strategy", "save_steps"),
        ("eval_strategy", "eval_steps"),
        ("eval_strategy", "evals_per_epoch"),
    ):
        if written(steps) and written(strategy) not in (None, False, "steps"):
            detail = f"{steps} is set, and {strategy} is {written(strategy)}"
            yield file.fault(steps, detail, f"remove {steps}, or set {strategy}: steps")
    key = "eval_steps" if written("eval_steps") else "eval_strategy"
    evaluates = written(key) and written("eval_strategy") != "no"
    if evaluates and written("val_set_size") == 0 and not written("test_datasets"):
        detail = f"{key} is set, and val_set_size is 0"
        yield file.fault(key, detail, f"remove {key}, or set val_set_size: 0.05")


def _sharding_faults(file: ConfigFile, plan: RunPlan) -> Iterator[Finding]:
    if not (options := side_files.fsdp_options(file["fsdp_config"])):
        return
    optimizer, bits = plan.optimizer, plan.quantization.bits
    if str(file["fsdp_version"] or options.get("version")) != "2":
        if "8bit" in optimizer.value and options.get("offload_params"):
            detail = f"FSDP1 cannot offload with {optimizer.value}"
            yield file.fault(optimizer.key, detail, "set optimizer: adamw_torch_fused")
        return
    if optimizer.value in ("adamw_8bit", "adamw_bnb_8bit"):
        detail = f"FSDP2 does not work with {optimizer.value}"
        yield file.fault(optimizer.key, detail, "set optimizer: adamw_torch_8bit")
    if bits.value and plan.method in ("dpo", "kto", "orpo"):
        detail = f"FSDP2 does not work with {bits.key} for {plan.method}"
        yield file.fault(bits.key, detail, f"set {plan.edits.unquantized}, or use DeepSpeed")


def newer_faults(file: ConfigFile, plan: RunPlan) -> Iterator[Finding]:
    """Those of the newest release, which an older one may not have."""
    for key in _WITHDRAWN:
        if file.values.get(key):
            yield file.fault(key, f"{key} is no longer supported", f"remove {key}")
    if file.values.get("save_safetensors") is False:
        yield file.fault("save_safetensors", "only safetensors can be saved", "remove this key")
    options = side_files.fsdp_options(file["fsdp_config"])
    is_fsdp2 = str(file["fsdp_version"] or options.get("version")) == "2"
    if is_fsdp2 and options.get("cpu_ram_efficient_loading") and plan.quantization.bits.value == 4:
        detail = "FSDP2's cpu_ram_efficient_loading does not work with load_in_4bit"
        yield file.fault("fsdp_config", detail, "set cpu_ram_efficient_loading: false")


def token_faults(
    file: ConfigFile, plan: RunPlan, model_type: str, tokenizer: Tokenizer
) -> Iterator[Finding]:
    """New tokens need their embeddings trained, which an adapter does not do."""
    layers = _EMBEDDINGS.get(model_type, ("embed_tokens", "lm_head"))
    saved = plan.lora and plan.lora.modules_to_save
    if not saved or set(layers) <= set(saved.value):
        return
    fix = f"set lora_modules_to_save: [{', '.join(dict.fromkeys((*saved.value, *layers)))}]"
    if file["tokens"]:
        detail = "tokens are added, and LoRA leaves their embeddings frozen"
        yield failed("model.vocab-mismatch", detail, fix, file.place("tokens"))
    special = file["special_tokens"]
    for role, text in special.items() if isinstance(special, dict) else ():
        if role == "pad_token" or not isinstance(text, str):
            continue
        # axolotl takes a text of up to two tokens for one that the model knows.
        if len(tokenizer.backend.encode(text, add_special_tokens=False).ids) > 2:
            detail = f"{text} is a new token, and LoRA leaves its embedding frozen"
            yield failed("model.vocab-mismatch", detail, fix, file.place(f"special_tokens.{role}"))
