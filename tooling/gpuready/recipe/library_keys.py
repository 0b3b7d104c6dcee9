"""Real settings of other libraries and trainers that a recipe lacks, and what to do instead."""

from __future__ import annotations

import re
from typing import NamedTuple

TITLES = {"axolotl": "axolotl", "llamafactory": "LLaMA-Factory", "trl": "TRL"}


class Feature(NamedTuple):
    """Something that our trainer leaves to others."""

    name: str
    words: str  # a pattern for whole words of a key or a value that asks for it
    settings: dict[str, str]  # what asks for it in each trainer that has it


def _method(name: str, words: str, **stages: str) -> Feature:
    settings = {"axolotl": f"rl: {name.lower()}", "llamafactory": f"stage: {name.lower()}"}
    settings |= {"trl": f"`trl {name.lower()}`", **stages}
    return Feature(name, words, {trainer: line for trainer, line in settings.items() if line})


FEATURES = (
    _method("KTO", "kto|(un)?desirable_weight"),
    _method("ORPO", "orpo", llamafactory="pref_loss: orpo", trl=""),
    _method("GRPO", "grpo|num_generations|reward_funcs|vllm", llamafactory=""),
    Feature("SimPO", "simpo", {"axolotl": "rl: simpo", "llamafactory": "pref_loss: simpo"}),
    Feature("PPO", "ppo|rlhf", {"llamafactory": "stage: ppo"}),
    _method("DPO", "dpo|^(rl|rl_beta|beta)$|pref|preference|ref_model"),
    Feature(
        "reward modelling",
        "reward|^rm$|seq_cls",
        {"axolotl": "reward_model: true", "llamafactory": "stage: rm", "trl": "`trl reward`"},
    ),
    Feature(
        "DeepSpeed",
        "deepspeed|ds_config|zero_?([123]|stage|optimization)",
        dict.fromkeys(TITLES, "deepspeed: FILE"),
    ),
    Feature(
        "full fine-tuning",
        "^full$|full_(fine_?)?tun(e|ing)",
        {"llamafactory": "finetuning_type: full", "trl": "use_peft: false"},
    ),
    Feature(
        "packing",
        "packing",
        {
            "axolotl": "sample_packing: true",
            "llamafactory": "packing: true",
            "trl": "packing: true",
        },
    ),
    Feature("DoRA", "dora", {"axolotl": "peft_use_dora: true", "llamafactory": "use_dora: true"}),
    Feature(
        "rsLoRA", "rslora", {"axolotl": "peft_use_rslora: true", "llamafactory": "use_rslora: true"}
    ),
    Feature("GaLore", "galore", {"llamafactory": "use_galore: true"}),
    Feature("NEFTune", "neftune", dict.fromkeys(TITLES, "neftune_noise_alpha: 5")),
    Feature(
        "Liger's kernels",
        "liger",
        {"llamafactory": "enable_liger_kernel: true", "trl": "use_liger_kernel: true"},
    ),
)
# Keys whose value names the feature, as in `stage: dpo`.
_CHOICES = ("method", "stage", "rl", "trainer", "type", "finetuning_type", "strategy", "loss_type")

_KEYS = {
    "transformers": """
        accelerator_config activation_checkpointing adam_beta1 adam_beta2 adam_epsilon
        auto_find_batch_size average_tokens_across_devices bf16_full_eval bnb_4bit_quant_storage
        data_seed dataloader_drop_last dataloader_num_workers dataloader_persistent_workers
        dataloader_pin_memory dataloader_prefetch_factor ddp_backend ddp_broadcast_buffers
        ddp_bucket_cap_mb ddp_find_unused_parameters ddp_timeout deepspeed device_map disable_tqdm
        do_eval do_predict do_train dtype eval_accumulation_steps eval_delay eval_on_start
        eval_strategy evaluation_strategy fp16_full_eval fp16_opt_level fsdp fsdp_config
        full_determinism gradient_checkpointing_kwargs greater_is_better group_by_length
        hub_model_id hub_private_repo hub_revision hub_strategy hub_token ignore_data_skip
        include_num_input_tokens_seen label_names label_smoothing_factor length_column_name
        liger_kernel_config llm_int8_skip_modules llm_int8_threshold load_best_model_at_end
        load_in_8bit local_rank log_level log_on_each_node logging_dir logging_first_step
        logging_nan_inf_filter logging_strategy lr_scheduler_kwargs metric_for_best_model
        neftune_noise_alpha no_cuda optim_args optim_target_modules overwrite_output_dir
        per_device_eval_batch_size prediction_loss_only push_to_hub remove_unused_columns
        resume_from_checkpoint revision run_name save_on_each_node save_only_model save_safetensors
        save_strategy skip_memory_metrics tf32 torch_compile torch_compile_backend
        torch_compile_mode torch_dtype torch_empty_cache_steps train_sampling_strategy use_cache
        use_cpu use_liger_kernel
    """,
    "trl": """
        activation_offloading assistant_only_loss chat_template_path completion_only_loss
        dataset_kwargs dataset_name dataset_num_proc dataset_text_field eval_packing
        lora_modules_to_save lora_r lora_target_modules lora_task_type loss_type max_length
        model_init_kwargs model_name_or_path model_revision packing packing_strategy
        pad_to_multiple_of pad_token padding_free router_aux_loss_coef shuffle_dataset
        truncation_mode use_bnb_nested_quant use_peft
    """,
    "peft": """
        alpha_pattern ensure_weight_tying exclude_modules fan_in_fan_out inference_mode
        init_lora_weights layer_replication layers_pattern layers_to_transform loftq_config
        lora_alpha lora_bias lora_dropout peft_type rank_pattern target_parameters
        trainable_token_indices use_dora use_qalora use_rslora
    """,
}
_OUR_FLAGS = {
    "resume_from_checkpoint": "--resume",
    **dict.fromkeys(("no_cuda", "use_cpu"), "--device cpu"),
}


def library_of(key: str) -> str | None:
    return next((library for library, keys in _KEYS.items() if key in keys.split()), None)


def other_trainers_for(word: str, value: object = None) -> tuple[str, str] | None:
    """If a key or a value asks for one of `FEATURES`: that we lack it, and who has it."""
    if word in _CHOICES and isinstance(value, str) and (named := other_trainers_for(value)):
        return named
    for feature in FEATURES:
        if re.search(rf"(?<![a-z])({feature.words})(?![a-z])", word.lower()):
            *first, last = (f"{TITLES[name]} ({line})" for name, line in feature.settings.items())
            trainers = f"{', '.join(first)} or {last}" if first else last
            return (
                f"gpuready's own trainer does supervised LoRA and QLoRA, without {feature.name}",
                f"train with {trainers}, whose config `preflight --config` checks too",
            )
    return None


def instead_of(key: str) -> str:
    return "remove it" + (f", and give train {_OUR_FLAGS[key]}" if key in _OUR_FLAGS else "")
